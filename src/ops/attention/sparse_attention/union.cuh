// The union of the runs of a tile's tokens, by all of a block's threads.
//
// Each token sets its runs' bits in a bitmap. A run's place in the list is the number of bits
// before its own, so the order does not depend on the lists' order or on timing, and repeats
// vanish. Each part of a tile finds the whole union, and lists an equal share.
#pragma once

#include "ops/attention/sparse_attention/shared.cuh"

namespace plait::sparse {

template <Config c>
class RunUnion {
 public:
  /// Before `list`.
  static PLAIT_INLINE void clear(const Params& p, Shared<c>& shared) {
    clear_bitmap(shared, p.batch.complete_runs(p.batch.capacity) + 1);
    auto* masks = reinterpret_cast<Chunk*>(shared.run_masks(p));
#pragma unroll 1
    for (int i = thread_id(); i < p.list_capacity / 8; i += threads) masks[i] = {};
    __syncthreads();
  }

  /// Requests the lists. A team of warps takes each token's.
  PLAIT_INLINE RunUnion(const Params& p, Shared<c>& shared, const Unit& unit)
      : p_(p),
        shared_(shared),
        unit_(unit),
        first_token_(p.team.quotient(warp_id())),
        first_rank_(p.team.remainder(warp_id()) * warp_size + lane_id()) {
    if (first_token_ < unit.tile.tokens) request(first_token_, 0);
  }

  /// Returns the length of this part's list.
  PLAIT_INLINE int list() {
    const int runs = p_.batch.complete_runs(unit_.tile.sequence.length) + 1;
    int listed = 0;
    if (c.warpgroups == 1 && unit_.tile.tokens == 1 && runs <= window_runs && runs > p_.top_k &&
        p_.top_k <= batch * rank_stride()) {
      if (list_as_given(listed)) return listed;
      listed = 0;
    }
#pragma unroll 1
    for (int window = 0; window < runs; window += window_runs) {
      if (window > 0) {
        clear_bitmap(shared_, runs - window);
        __syncthreads();
      }
      listed += list_window(window, words_for(runs - window), listed);
      __syncthreads();
    }
    return listed;
  }

 private:
  static constexpr int threads = c.threads();
  /// The entries that a thread holds at once: all, for a full tile at the usual `top_k`.
  static constexpr int batch = 8 * c.warpgroups;

  // Of each 1,024 runs, neighbours take different words, or their atomics would take turns.
  static PLAIT_INLINE u32 word_of(u32 run) { return run / 1024 * 32 + run % 32; }
  static PLAIT_INLINE u32 bit_of(u32 run) { return 1U << run / 32 % 32; }
  static PLAIT_INLINE int words_for(int runs) {
    return static_cast<int>(ceil_div<u32>(lesser(runs, window_runs), 1024) * 32);
  }

  static PLAIT_INLINE void clear_bitmap(Shared<c>& shared, int runs) {
    auto* words = reinterpret_cast<Chunk*>(shared.operands.bitmap.words);
#pragma unroll 1
    for (int i = thread_id(); i < words_for(runs) / 4; i += threads) words[i] = {};
  }

  PLAIT_INLINE int rank_stride() const { return p_.team.value * warp_size; }

  PLAIT_INLINE bool fits_32_bits(Indices::Raw run) const {
    return p_.run_bytes == 4 || run.high == 0;
  }

  // Past the list's end it repeats the last entry.
  PLAIT_INLINE void request(int token, int first) {
    const Indices list{
        {p_.runs.at(unit_.tile.sequence.index, unit_.tile.token(token)), {p_.runs.stride[2], 0}},
        p_.run_bytes};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (i % 2 == 0 && first + i * rank_stride() >= p_.top_k) break;
      held_[i] = list.read(
          static_cast<u32>(lesser(first + i * rank_stride() + first_rank_, p_.top_k - 1)));
    }
  }

  // Calls `visit(token, run - window)` for this thread's share of the window's selections.
  template <class Visit>
  PLAIT_INLINE void for_selections(int window, Visit visit) {
    const attention::TokenTile& tile = unit_.tile;
    const int teams = p_.team.quotient(threads / warp_size);
    const bool all_held = tile.tokens <= teams && p_.top_k <= batch * rank_stride();
#pragma unroll 1
    for (int token = first_token_; token < tile.tokens && first_token_ < teams; token += teams) {
      const int visible = p_.batch.visible_tokens(tile.sequence, tile.first + token);
      const int complete = p_.batch.complete_runs(visible);
      if (first_rank_ == 0) {
        shared_.visible[token] = visible;
        const u32 unfinished = complete - window;
        if (visible > complete * p_.batch.run_length.value && unfinished < window_runs)
          visit(token, unfinished);
      }
      const u32 end = clamped(complete - window, 0, window_runs);
#pragma unroll 1
      for (int first = 0; first < p_.top_k; first += batch * rank_stride()) {
        if (!all_held) request(token, first);
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          if (i % 2 == 0 && first + i * rank_stride() >= p_.top_k) break;
          const u32 run = held_[i].low - window;
          if (run < end && fits_32_bits(held_[i])) visit(token, run);
        }
      }
    }
  }

  // One token's list is its own union, unless an entry is repeated or out of range. Returns whether
  // none is. If one is, the bits that were set are right, and the masks are clear again.
  PLAIT_INLINE bool list_as_given(int& listed) {
    const int visible = p_.batch.visible_tokens(unit_.tile.sequence, unit_.tile.first);
    const u32 complete = p_.batch.complete_runs(visible);
    const u32 all =
        p_.top_k + (visible > static_cast<int>(complete) * p_.batch.run_length.value ? 1 : 0);
    const u32 first = unit_.share_before(all, 0);
    listed = static_cast<int>(unit_.share_before(all, 1) - first);
    const auto put = [&](u32 rank, u32 run) {
      if (rank - first >= static_cast<u32>(listed)) return;
      shared_.runs()[rank - first] = static_cast<int>(run);
      shared_.run_masks(p_)[rank - first] = 1;
    };
    if (thread_id() == 0) {
      shared_.visible[0] = visible;
      put(p_.top_k, complete);
    }
    u32 faults = 0;
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int rank = i * rank_stride() + first_rank_;
      if (first_token_ > 0 || rank >= p_.top_k) break;
      const u32 run = held_[i].low;
      put(rank, run);
      faults |=
          run < complete && fits_32_bits(held_[i])
              ? atomicOr(&shared_.operands.bitmap.words[word_of(run)], bit_of(run)) & bit_of(run)
              : 1;
    }
    if (!sync_threads_and_vote<threads>(0, faults != 0)) return true;
#pragma unroll 1
    for (int i = thread_id(); i < listed; i += threads) shared_.run_masks(p_)[i] = 0;
    return false;
  }

  // Fills `before`, and returns the number of bits.
  PLAIT_INLINE int count_bits(int words) {
    auto& bitmap = shared_.operands.bitmap;
    const int share = static_cast<int>(ceil_div<u32>(words, threads));
    const int first = thread_id() * share;
    const int end = lesser(first + share, words);
    int mine = 0;
#pragma unroll 1
    for (int i = first; i < end; ++i) mine += count_ones(bitmap.words[i]);
    const int through = inclusive_sum(mine);
    if (lane_id() == warp_size - 1) shared_.warp_totals[warp_id()] = through;
    __syncthreads();
    const int total = lane_id() < threads / warp_size ? shared_.warp_totals[lane_id()] : 0;
    int before = through - mine + __reduce_add_sync(whole_warp, lane_id() < warp_id() ? total : 0);
#pragma unroll 1
    for (int i = first; i < end; ++i) {
      bitmap.before[i] = before;
      before += count_ones(bitmap.words[i]);
    }
    return __reduce_add_sync(whole_warp, total);
  }

  PLAIT_INLINE int list_window(int window, int words, int listed) {
    auto& bitmap = shared_.operands.bitmap;
    for_selections(window, [&](int /*token*/, u32 run) {
      atomicOr(&bitmap.words[word_of(run)], bit_of(run));
    });
    __syncthreads();
    const u32 all = count_bits(words);
    const u32 first = unit_.share_before(all, 0);
    const u32 count = unit_.share_before(all, 1) - first;
    __syncthreads();
    auto* masks = reinterpret_cast<u32*>(shared_.run_masks(p_));
    for_selections(window, [&](int token, u32 run) {
      const u32 word = word_of(run);
      const u32 place =
          bitmap.before[word] + count_ones(bitmap.words[word] & (bit_of(run) - 1)) - first;
      if (place >= count) return;
      const u32 at = listed + place;
      const u32 others = atomicOr(&masks[at / 2], 1U << (token + at % 2 * 16)) >> at % 2 * 16;
      if (static_cast<u16>(others) == 0) shared_.runs()[at] = window + static_cast<int>(run);
    });
    return static_cast<int>(count);
  }

  const Params& p_;
  Shared<c>& shared_;
  const Unit& unit_;
  int first_token_, first_rank_;
  Indices::Raw held_[batch];
};

}  // namespace plait::sparse
