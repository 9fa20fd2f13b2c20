// The consumers' main loop of attention on Hopper, after FlashAttention-3. For each slice j of
// keys:
//
//   S(j) = Q K(j)^T,   P(j) = 2^(scale * S(j) - shift),   O += P(j) V(j)
//
// A warpgroup owns 64 rows, and S, P and O stay in its registers. It starts S(j) and P(j - 1) V(j -
// 1) together, and works P(j) out while the second runs. Warpgroups may also take turns to start
// their products, so that one's softmax falls under another's.
//
// The caller supplies the rest:
// - Q, in shared memory.
// - A source of K and V, such as KvReader. Whoever fills its stages must leave no NaN in V, even
//   for keys that are masked.
// - The number of slices, and each row's mask.
// - What becomes of the result. `for_output_chunks` helps to write it.
#pragma once

#include "device/reduce.cuh"
#include "device/wide_wgmma.cuh"
#include "ops/attention/softmax_stats.h"

namespace plait::attention {

struct MainloopShape {
  DType operand;   ///< Of Q, K, P and V: bf16 or fp16.
  int key_dim;     ///< A multiple of 16.
  int value_dim;   ///< 64, 128, 192 or 256.
  int slice;       ///< Keys: 64, 80, 96 or 128.
  int warpgroups;  ///< Of consumers.
  /// P V is two products of half the width. ptxas refuses one of 256 columns in a block of more
  /// than 384 threads.
  bool halves = false;
};

/// Stages of one slice of K or of V, each a SwizzledMatrix with a row for each key.
template <int stages>
struct StageBarriers {
  /// `empty` takes an arrival from each consumer warp.
  Barrier full[stages], empty[stages];
};

/// The stage that is next in a ring, and the phase of its barriers.
template <int stages>
struct RingCursor {
  int stage = 0, phase = 0;

  PLAIT_INLINE void advance() {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }
};

/// A consumer's end of a ring, which runs on from tile to tile.
template <int stages, int stage_bytes>
class StageReader {
 public:
  PLAIT_INLINE StageReader(const void* first, StageBarriers<stages>& barriers)
      : first_(shared_address(first)), barriers_(barriers) {}

  /// Returns the stage's address.
  PLAIT_INLINE u32 wait() {
    barriers_.full[cursor_.stage].wait(cursor_.phase);
    return first_ + cursor_.stage * stage_bytes;
  }

  PLAIT_INLINE void release() {
    if (lane_id() == 0) barriers_.empty[cursor_.stage].arrive();
    cursor_.advance();
  }

  PLAIT_INLINE int stage() const { return cursor_.stage; }

 private:
  u32 first_;
  StageBarriers<stages>& barriers_;
  RingCursor<stages> cursor_;
};

/// A source is anything with `keys` and `values`, each with `wait` and `release`. K(j) is released
/// before its mask is applied, and before V(j - 1) is.
template <class Keys, class Values = Keys>
struct KvReader {
  Keys keys;
  Values values;
};

/// Named barriers from this one on, one for each warpgroup, pass the turn.
inline constexpr int first_turn_barrier = 8;

template <MainloopShape s>
class Mainloop {
 public:
  using Scores = WideAccumulator<s.slice>;
  using Outputs = WideAccumulator<s.value_dim>;
  using Queries = SwizzledMatrix<64>;

  /// `outputs` is the sum of P V, not yet divided by `stats[r].sum`.
  struct Result {
    Outputs outputs;
    SoftmaxStats stats[2];
  };

  /// Once in each consumer warpgroup, before its first tile. `warpgroup` must be `uniform`.
  explicit PLAIT_INLINE Mainloop(int warpgroup) : warpgroup_(warpgroup) {
    if (s.warpgroups > 1 && warpgroup == s.warpgroups - 1) pass_turn();
  }

  /// Takes the source's next `slices`, at least one.
  ///
  /// - `scales[r]` is positive, and turns a score of the lane's row r into a logit in base 2.
  /// - `mask(slice, scores)` sets the scores that a row does not see to minus infinity, and may
  /// change
  ///   the others. A branch in it must be uniform across the warp.
  /// - `after_queries()` is called once this warp has done with Q.
  /// - With `take_turns`, all warpgroups must be in this call, with the same `slices`.
  template <class Source, class Mask, class AfterQueries>
  PLAIT_INLINE Result attend(Queries queries, Source& source, int slices, const float (&scales)[2],
                             bool take_turns, Mask mask, AfterQueries after_queries) const {
    Result result;
    Scores scores;
    Weights weights;
    float factors[2];

    start_scores(scores, queries, source.keys.wait());
    result.outputs = {};
    result.stats[0] = result.stats[1] = {empty_shift, 0};
    Mma::template wait<0>();
    scores.pin();
    source.keys.release();
    mask(0, scores);
    move_shifts(scores, scales, result.stats, factors);
    exponentiate(scores, scales, result.stats);
    pack(scores, weights);

#pragma unroll 1
    for (int slice = 1; slice < slices; ++slice) {
      const u32 keys = source.keys.wait();
      if (take_turns) wait_for_turn();
      start_scores(scores, queries, keys);
      start_outputs(result.outputs, weights, source.values.wait());
      if (take_turns) pass_turn();

      Mma::template wait<1>();
      scores.pin();
      source.keys.release();
      mask(slice, scores);
      const bool moved = move_shifts(scores, scales, result.stats, factors);
      exponentiate(scores, scales, result.stats);
      scores.pin();

      // The branch also stops ptxas from moving the wait above the exponentials.
      if (__any_sync(whole_warp, moved)) {
        finish_outputs(result.outputs, weights);
        result.outputs.for_each([&](int r, int /*column*/, float& x) { x *= factors[r]; });
      }
      finish_outputs(result.outputs, weights);
      source.values.release();
      pack(scores, weights);
    }

    start_outputs(result.outputs, weights, source.values.wait());
    after_queries();
    for (SoftmaxStats& stats : result.stats) stats.sum = team_sum<4>(stats.sum);
    finish_outputs(result.outputs, weights);
    source.values.release();
    return result;
  }

  /// In place of `attend`, for a warpgroup that has no rows in a tile.
  template <class Source>
  static PLAIT_INLINE void skip(Source& source, int slices) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      source.keys.wait();
      source.keys.release();
      source.values.wait();
      source.values.release();
    }
  }

 private:
  using Mma = WarpgroupMma<s.operand>;
  using Stage = SwizzledMatrix<s.slice>;
  using Weights = Chunk[s.slice / 16];

  PLAIT_INLINE void wait_for_turn() const {
    sync_threads_as<2 * warpgroup_size>(first_turn_barrier + warpgroup_);
  }

  PLAIT_INLINE void pass_turn() const {
    arrive_at<2 * warpgroup_size>(first_turn_barrier +
                                  (warpgroup_ + 1 < s.warpgroups ? warpgroup_ + 1 : 0));
  }

  static PLAIT_INLINE void start_scores(Scores& scores, Queries queries, u32 stage) {
    // Or every step's descriptor would be kept in registers from slice to slice.
    const Queries q{pin_register(queries.address)};
    const Stage keys{stage};
    Mma::begin();
    wgmma<s.operand, Major::column, false>(scores, q.along_rows(0), keys.along_rows(0));
#pragma unroll
    for (int k = 1; k < s.key_dim / 16; ++k)
      wgmma<s.operand, Major::column, true>(scores, q.along_rows(k), keys.along_rows(k));
    Mma::commit();
  }

  static PLAIT_INLINE void start_outputs(Outputs& outputs, Weights& weights, u32 stage) {
    pin(outputs, weights);
    Mma::begin();
    constexpr int parts = s.halves ? 2 : 1;
    constexpr int width = s.value_dim / parts;
#pragma unroll
    for (int i = 0; i < s.slice / 16 * parts; ++i) {
      const int k = i / parts;
      const int part = i % parts;
      wgmma<s.operand, Major::row, true>(
          reinterpret_cast<WideAccumulator<width>*>(&outputs)[part], weights[k],
          Stage{stage + part * width / 64 * Stage::line_stride}.down_columns(k));
    }
    Mma::commit();
  }

  static PLAIT_INLINE void finish_outputs(Outputs& outputs, Weights& weights) {
    Mma::template wait<0>();
    pin(outputs, weights);
  }

  static PLAIT_INLINE void pin(Outputs& outputs, Weights& weights) {
    outputs.pin();
#pragma unroll
    for (int i = 0; i < s.slice / 4; ++i)
      weights[i / 4].word[i % 4] = pin_register(weights[i / 4].word[i % 4]);
  }

 public:
  // The softmax's steps, which suit mma.sync's registers too.

  /// Returns whether the warp's shifts moved. The outputs must then be multiplied by `factors`.
  /// A row's shift follows from its own scores alone, so its bits do not depend on its tile.
  static PLAIT_INLINE bool move_shifts(Scores& scores, const float (&scales)[2],
                                       SoftmaxStats (&stats)[2], float (&factors)[2]) {
    float largest[2][2];  // Two chains for each row halve the wait.
    scores.for_each([&](int r, int column, float score) {
      float& chain = largest[r][column % 2];
      chain = column < 2 ? score : fmaxf(chain, score);
    });
    bool passed = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      largest[r][0] = fmaxf(largest[r][0], largest[r][1]);
      passed |= fmaf(largest[r][0], scales[r], -stats[r].shift) > largest_log2_weight;
    }
    if (!__any_sync(whole_warp, passed)) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float score = team_max<4>(largest[r][0]);
      const bool moves = fmaf(score, scales[r], -stats[r].shift) > largest_log2_weight;
      const float shift = moves ? fmaf(score, scales[r], -fresh_log2_weight) : stats[r].shift;
      factors[r] = power_of_2(stats[r].shift - shift);
      stats[r] = {shift, stats[r].sum * factors[r]};
    }
    return true;
  }

  static PLAIT_INLINE void exponentiate(Scores& scores, const float (&scales)[2],
                                        SoftmaxStats (&stats)[2]) {
    scores.for_each([&](int r, int /*column*/, float& score) {
      score = power_of_2(fmaf(score, scales[r], -stats[r].shift));
      stats[r].sum += score;
    });
  }

  static PLAIT_INLINE void pack(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < s.slice / 4; ++i) {
      const float* pair = scores.value[i / 2][i % 2];
      weights[i / 4].word[i % 4] = narrow<s.operand>(pair[0], pair[1]);
    }
  }

 private:
  int warpgroup_;
};

/// Multiplies row r by `factors[r]`, rounds it to a 16-bit `dtype`, and calls
/// `visit(r, channel, chunk)` with eight neighbouring channels. Four lanes have 64 bytes in a row.
template <DType dtype, int columns, class Visit>
PLAIT_INLINE void for_output_chunks(const WideAccumulator<columns>& outputs,
                                    const float (&factors)[2], Visit visit) {
  // Two rounds of swaps transpose the 4 x 4 words that four lanes hold.
  const auto swap = [](u32& low, u32& high, int distance) {
    const bool upper = (lane_id() & distance) != 0;
    const u32 other = __shfl_xor_sync(whole_warp, upper ? low : high, distance);
    low = upper ? other : low;
    high = upper ? high : other;
  };
#pragma unroll
  for (int i = 0; i < columns / 16; ++i) {
    const int r = i % 2;
    Chunk chunk;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* pair = outputs.value[i / 2 * 4 + j][r];
      chunk.word[j] = narrow<dtype>(pair[0] * factors[r], pair[1] * factors[r]);
    }
    swap(chunk.word[0], chunk.word[1], 1);
    swap(chunk.word[2], chunk.word[3], 1);
    swap(chunk.word[0], chunk.word[2], 2);
    swap(chunk.word[1], chunk.word[3], 2);
    visit(r, i / 2 * 32 + lane_id() % 4 * 8, chunk);
  }
}

}  // namespace plait::attention
