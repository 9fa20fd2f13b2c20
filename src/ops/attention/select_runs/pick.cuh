// out[token] = the runs with the `top_k` highest scores, in ascending order; ties go to the
// earlier.
//
// A block owns a token. Scores are not negative, so their bits order them as integers. A radix
// selection finds the least score that is taken, 11 bits at a time, and stops early once all that
// share its leading bits are taken. Counts are exact, so timing changes nothing.
//
// Scores stay in registers, 32 to a thread. Those of a longer sequence are read again for each
// pass, a segment at a time.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/attention/select_runs/params.h"

namespace plait::selection {

/// Scores above `score` are taken, and the first `ties` that equal it.
struct Threshold {
  int score, ties;
};

template <Config c>
class Picker {
 public:
  struct Shared {
    /// The last takes the scores that a pass has no interest in.
    alignas(16) int counts[bins + 1];
    /// For each four scores, which are above the threshold; and in the high half, equal to it.
    alignas(8) u8 verdicts[c.threads() * held_scores / 4];
    u32 warp_totals[c.warps];
    struct alignas(16) Crossing {
      int bin, above, count;
    } crossing;
    int runs[attention::max_top_k];  ///< Only `top_k` exist.
  };

  static PLAIT_INLINE void clear(Shared& shared) {
#pragma unroll
    for (int i = 0; i < bins / 4; i += c.threads()) {
      if (i + thread_id() < bins / 4) reinterpret_cast<Chunk*>(shared.counts)[i + thread_id()] = {};
    }
    __syncthreads();
  }

  PLAIT_INLINE Picker(Shared& shared, const float* scores, int runs)
      : shared_(shared), scores_(scores), runs_(runs) {
    if (runs <= segment) load(0);
  }

  PLAIT_INLINE Threshold find_threshold(int top_k) {
    u32 highest = 0x7fffffff;  // That the threshold can be. The bins run down from it.
    int wanted = top_k;
#pragma unroll 1
    for (int shift = 20;; shift = greater(shift - 11, 0)) {
      for_segments([&](int /*start*/) {
        for_held([&](int /*i*/, const Chunk& four) {
#pragma unroll
          for (const u32 score : four.word) {
            atomicAdd(&shared_.counts[lesser<u32>((highest - score) >> shift, bins)], 1);
          }
        });
      });
      __syncthreads();
      const auto [bin, above, count] = find_crossing(wanted);
      highest -= bin << shift;
      wanted -= above;
      if (count == wanted) return {static_cast<int>(highest - (1U << shift)), 0};
      if (shift == 0) return {static_cast<int>(highest), wanted};
    }
  }

  /// Fills `Shared::runs`.
  PLAIT_INLINE void list_runs(Threshold threshold, int top_k) {
    int above = 0;
    int equal = 0;
    for_segments([&](int start) {
      u8* last = &shared_.verdicts[(held_ - 1) * c.threads() + thread_id()];
      for_held([&](int i, const Chunk& four) {
        u32 verdict = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (static_cast<int>(four.word[j]) > threshold.score) verdict |= 1U << j;
          if (static_cast<int>(four.word[j]) == threshold.score) verdict |= 16U << j;
        }
        last[-i64{i} * c.threads()] = verdict;
      });
      __syncthreads();

      // From here on a thread has 32 neighbouring runs.
      const bool live = 8 * thread_id() < held_ * c.threads();
      const u64 verdicts = live ? reinterpret_cast<const u64*>(shared_.verdicts)[thread_id()] : 0;
      u32 taken = low_halves(verdicts);
      u32 tied = low_halves(verdicts >> 4);
      const auto [before, all] = sums(count_ones(taken) | count_ones(tied) << 16);
      const int earlier_ties = equal + static_cast<int>(before >> 16);
      u32 rank = above + (before & 0xffff) + lesser(earlier_ties, threshold.ties);
#pragma unroll 1
      for (int room = threshold.ties - earlier_ties; room > 0 && tied != 0;
           --room, tied &= tied - 1) {
        taken |= tied & -tied;
      }
      // Offsets out of order can leave a token's scores unwritten, and its counts wrong.
#pragma unroll 1
      for (; taken != 0 && rank < static_cast<u32>(top_k); taken &= taken - 1) {
        shared_.runs[rank++] = start + 32 * thread_id() + __ffs(static_cast<int>(taken)) - 1;
      }
      above += static_cast<int>(all & 0xffff);
      equal += static_cast<int>(all >> 16);
    });
    __syncthreads();
  }

 private:
  static constexpr int segment = c.threads() * held_scores;
  static constexpr int stride = 4 * c.threads();

  struct Sums {
    u32 before, all;
  };

  // The low four bits of each byte, in order.
  static PLAIT_INLINE u32 low_halves(u64 bytes) {
    const auto pairs = [](u32 word) { return (word & 0x0f0f0f0f) | (word >> 4 & 0x00f000f0); };
    return __byte_perm(pairs(bytes), pairs(bytes >> 32), 0x6420);
  }

  // Over the threads before this one, and over all.
  PLAIT_INLINE Sums sums(u32 mine) const {
    const u32 through = inclusive_sum(mine);
    if (lane_id() == warp_size - 1) shared_.warp_totals[warp_id()] = through;
    __syncthreads();
    const u32 other = lane_id() < c.warps ? shared_.warp_totals[lane_id()] : 0;
    return {__reduce_add_sync(whole_warp, lane_id() < warp_id() ? other : 0) + through - mine,
            __reduce_add_sync(whole_warp, other)};
  }

  // The bin of the `wanted`-th highest score. It leaves the counts at zero.
  PLAIT_INLINE typename Shared::Crossing find_crossing(int wanted) const {
    constexpr int share = bins / c.threads();
    constexpr int width = lesser(share, 4);
    constexpr int pieces = share / width;
    struct alignas(4 * width) Piece {
      int counts[width];
    };
    Piece* own = reinterpret_cast<Piece*>(shared_.counts) + thread_id() * pieces;
    // Lanes start at different pieces, which spares the banks.
    const auto piece = [&](int i) -> Piece& { return own[i ^ lane_id() * pieces / 8 % pieces]; };
    int mine = 0;
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const Piece read = piece(i);
      for (const int count : read.counts) mine += count;
    }
    const int above = static_cast<int>(sums(mine).before);
    // The warp of the thread that has the bin gives each of that thread's bins a lane.
    if (const u32 owners = __ballot_sync(whole_warp, above < wanted && wanted <= above + mine)) {
      const int owner = bit_width(owners) - 1;
      const int bin = (warp_id() * warp_size + owner) * share + lane_id() % share;
      const int count = shared_.counts[bin];
      int through = count;
#pragma unroll
      for (int distance = 1; distance < share; distance *= 2) {
        const int before = __shfl_up_sync(whole_warp, through, distance);
        if (lane_id() >= distance) through += before;
      }
      through += __shfl_sync(whole_warp, above, owner);
      if (lane_id() < share && through - count < wanted && wanted <= through) {
        shared_.crossing = {bin, through - count, count};
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < pieces; ++i) piece(i) = {};
    __syncthreads();
    return shared_.crossing;
  }

  // A thread takes four scores of each `stride`, the last first: only those can be past the end.
  PLAIT_INLINE void load(int start) {
    held_ = ceil_div<u32>(lesser(runs_ - start, segment), stride);
    const int last = start + (held_ - 1) * stride + 4 * thread_id();
    const char* from = reinterpret_cast<const char*>(scores_ + last);
    for_held([&](int i, Chunk& four) {
      four = load_chunk<16>(from - 4L * stride * i, i > 0 || last < runs_ ? 16 : 0);
    });
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (last + j >= runs_) fours_[0].word[j] = ~0U;
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_segments(Visit visit) {
#pragma unroll 1
    for (int start = 0; start < runs_; start += segment) {
      if (runs_ > segment) load(start);
      visit(start);
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_held(Visit visit) {
#pragma unroll
    for (int i = 0; i < held_scores / 4; ++i) {
      if (i > 0 && i >= held_) break;
      visit(i, fours_[i]);
    }
  }

  Shared& shared_;
  const float* scores_;
  int runs_;
  int held_ = 0;
  Chunk fours_[held_scores / 4];  // Past the last run, -1.
};

template <Config c>
PLAIT_INLINE void pick(const Params& p) {
  static_assert(sizeof(typename Picker<c>::Shared) <= c.picking_bytes(attention::max_top_k));
  auto& memory = shared_in_register<typename Picker<c>::Shared>();
  // In a prompt, the last tokens have the most runs.
  const int token = p.tiling.end - 1 - static_cast<int>(grid_across());
  // The first kernel has waited for those before it, and writes only the scores.
  const bool ragged = p.batch.ragged();
  const int sequence =
      ragged ? p.batch.packing.sequence_at(token) : p.sequence_tokens.quotient(token);
  const int on_axis = ragged ? token : token - sequence * p.batch.tokens;
  int runs = 0;
  if (p.batch.packing.sequences > 0) {
    const Sequence s = p.batch.sequence(ragged, sequence);
    const int within = on_axis - s.first_token;
    if (within >= 0 && within < s.tokens)
      runs = p.batch.complete_runs(p.batch.visible_tokens(s, within));
  }
  runs = uniform(runs);
  char* out = pin_register(p.out.at(sequence, on_axis, thread_id()));
  Picker<c>::clear(memory);
  wait_for_previous_kernel();
  release_next_kernel();

  if (runs > p.top_k) {
    Picker<c> picker(memory, p.scores + (token - p.tiling.begin) * p.score_stride, runs);
    picker.list_runs(picker.find_threshold(p.top_k), p.top_k);
  }
#pragma unroll 1
  for (int rank = thread_id(); rank < p.top_k;
       rank += c.threads(), out += c.threads() * p.out.stride[2]) {
    const int run = runs > p.top_k ? memory.runs[rank] : rank;
    store_bits<DType::int32>(out, rank < runs ? run : -1);
  }
}

}  // namespace plait::selection
