// The last of a preparer's work on a KDA chunk: from the products of its keys and queries to T and
// M (kda.cuh).
#pragma once

#include "device/elements.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

/// The three 8 x 8 quarters of a lower triangle of 16 x 16, in reading order. A lane has a pair of
/// each, on row `lane / 4`.
struct LowerQuarters {
  float value[3][2];

  static constexpr int half_of(int quarter) { return quarter == 0 ? 0 : 1; }
  /// How far element `j` of a pair is under the diagonal.
  static PLAIT_INLINE int depth(int quarter, int j) {
    return quarter == 1 ? 8 : lane_id() / 4 - lane_id() % 4 * 2 - j;
  }

  /// As the quarters of `parts` matrices that add up to it.
  template <DType dtype, int parts>
  PLAIT_INLINE void store(Chunk (*to)[warp_size]) const {
    Parts<dtype, parts> pairs[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) pairs[i] = Parts<dtype, parts>::of(value[i][0], value[i][1]);
#pragma unroll
    for (int i = 0; i < parts; ++i) {
      const u32 words[4] = {pairs[0].part[i], 0, pairs[1].part[i], pairs[2].part[i]};
      stmatrix(shared_address(&to[i][lane_id()]), words);
    }
  }

  /// Becomes (I - N)^-1 times itself, by forward substitution. N is zero on and over the diagonal.
  PLAIT_INLINE void substitute(const LowerQuarters& N) {
#pragma unroll
    for (int step = 0; step < kda_chunk - 1; ++step) {
      const int m = step % 8;
      const auto factor = [&](int i) {
        return __shfl_sync(whole_warp, N.value[i][m % 2], m / 2, 4);
      };
      const float lower = factor(step < 8 ? 1 : 2);
      const float upper = step < 7 ? factor(0) : 0;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float left = from_row(value[step / 8][j], m);
        value[1][j] = fmaf(lower, left, value[1][j]);
        if (step < 7) value[0][j] = fmaf(upper, left, value[0][j]);
        if (step >= 8) value[2][j] = fmaf(lower, from_row(value[2][j], m), value[2][j]);
      }
    }
  }
};

/// A chunk's sums over the key channels. A group is eight rows of `KdaOperands::from_start`, and
/// each entry is a lane's pair of an 8 x 8.
template <auto c>
struct KdaProducts {
  static constexpr int kinds = KdaOperands<c>::kinds, groups = 2 * kinds;

  float by_first[groups][2] = {};  ///< Each group with the first half's keys.
  float by_second[2][2] = {};      ///< The second half's groups with its keys.
  /// Undecayed, and so exact: [i][j] is group i / 2 * 2 + j with group i.
  float plain[groups][2][2] = {};

  /// Of k . k, or for `kind` 1 of q . k.
  PLAIT_INLINE float at(int kind, int quarter, int j) const {
    return quarter < 2 ? by_first[quarter * kinds + kind][j] : by_second[kind][j];
  }

  /// By a helper.
  PLAIT_INLINE void hand_over(KdaControl<c>& control) const {
#pragma unroll
    for (int i = 0; i <= kinds; ++i) {
      const float(*pairs)[2] = i < kinds ? &by_first[2L * i] : by_second;
      Floats<4>::of({pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]})
          .write(&control.matrices[i][lane_id()]);
    }
    if (lane_id() % 4 != row() / 2) return;
#pragma unroll
    for (int i = 0; i < diagonals; ++i) control.diagonals[i][row()] = diagonal(i);
  }

  /// Of `plain`, it leaves only the diagonals right.
  PLAIT_INLINE void add_helpers(const KdaControl<c>& control) {
#pragma unroll
    for (int i = 0; i <= kinds; ++i) {
      float(*pairs)[2] = i < kinds ? &by_first[2L * i] : by_second;
      const auto other = Floats<4>::read(&control.matrices[i][lane_id()]);
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j / 2][j % 2] += other[j];
    }
#pragma unroll
    for (int i = 0; i < diagonals; ++i) {
      for (float& sum : plain[first_of(i)][second_of(i)]) sum += control.diagonals[i][row()];
    }
  }

  /// Of the lane's row of a group.
  PLAIT_INLINE float squared_norm(int group) const {
    return __shfl_sync(whole_warp, diagonal(group), row() / 2, 4);
  }

  /// q . k of one token, if that is the lane's row and `j` its column.
  PLAIT_INLINE float own_score(int half, int j) const { return plain[2L * half][1][j]; }

 private:
  // The diagonals of `plain` that are needed: each group with itself, and then each half's q . k.
  static constexpr int diagonals = c.summary ? groups : groups + 2;
  static constexpr int first_of(int i) { return i < groups ? i : 2 * (i - groups); }
  static constexpr int second_of(int i) { return i < groups ? i % 2 : 1; }
  static PLAIT_INLINE int row() { return lane_id() / 4; }

  // In the lane whose pair is on it.
  PLAIT_INLINE float diagonal(int i) const {
    const float(&pair)[2] = plain[first_of(i)][second_of(i)];
    return selected(row() % 2 == 0, pair[0], pair[1]);
  }
};

/// `beta` is that of token `lane % 16`.
template <auto c>
PLAIT_INLINE void solve_chunk(KdaControl<c>& to, const KdaProducts<c>& products, float beta,
                              float scale) {
  float key_scales[2];
  float query_scales[2] = {};
  float rates[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float squares = products.squared_norm(half * products.kinds);
    // A key of zeros writes nothing, but its scale of 1,000 could overflow fp16 on the way.
    key_scales[half] =
        selected(c.gates.l2_norm && squares == 0, 0, delta::unit_scale(c.gates, squares));
    rates[half] = key_scales[half] * __shfl_sync(whole_warp, beta, 8 * half + lane_id() / 4);
    if constexpr (!c.summary)
      query_scales[half] = scale * delta::unit_scale(c.gates, products.squared_norm(2 * half + 1));
  }
  // Each of a row's four lanes stores one of its numbers.
  const bool second = lane_id() % 2 != 0;
  const float own = selected(lane_id() % 4 < 2, selected(second, key_scales[1], key_scales[0]),
                             selected(second, query_scales[1], query_scales[0]));
  to.scales[lane_id() / 2 % 2][lane_id() / 8 * 4 + lane_id() % 2 * 2 + lane_id() / 4 % 2] =
      stays_shifted<c> ? own * unshift : own;

  LowerQuarters N;
  LowerQuarters T;
  LowerQuarters M;
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const int quarter = i / 2;
    const int j = i % 2;
    const int half = LowerQuarters::half_of(quarter);
    const int depth = LowerQuarters::depth(quarter, j);
    const float rate = rates[half];
    // What is over the diagonal may have overflowed.
    N.value[quarter][j] = depth > 0 ? products.at(0, quarter, j) * -(rate * key_scales[half]) : 0;
    T.value[quarter][j] = depth == 0 ? rate : 0;
    if constexpr (!c.summary) {
      const float earlier = depth > 0 ? products.at(1, quarter, j) : 0;
      M.value[quarter][j] =
          (depth == 0 ? products.own_score(half, j) : earlier) * query_scales[half];
    }
  }
  if constexpr (!c.summary) M.store<c.input, 1>(&to.matrices[M_panel]);
  T.substitute(N);
  T.store<c.input, T_parts>(to.matrices);
}

}  // namespace plait::delta_prefill
