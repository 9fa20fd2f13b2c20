// Mainloop's `attend` on mma.sync, for any architecture. A warp works alone on its 16 rows, and
// takes each slice's keys and then its values.
#pragma once

#include "ops/attention/mainloop.cuh"

namespace plait::attention {

template <MainloopShape s, class Source, class Mask>
PLAIT_INLINE auto attend_by_warp(SwizzledMatrix<64> queries, Source& source, int slices,
                                 const float (&scales)[2], Mask mask) {
  using Loop = Mainloop<s>;
  using Stage = SwizzledMatrix<s.slice>;
  const int lane = lane_id();
  typename Loop::Result result{{}, {{empty_shift, 0}, {empty_shift, 0}}};
  // The two right operands are 16 columns, from `first` on.
  const auto multiply = [](auto& sums, int first, const Chunk& left, const Chunk& right) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& to = sums.value[first / 8 + i];
      multiply_add<s.operand>(to[0], to[1], left.word, right.word[2L * i], right.word[2 * i + 1]);
    }
  };

#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    typename Loop::Scores scores{};
    const Stage keys{source.keys.wait()};
#pragma unroll
    for (int k = 0; k < s.key_dim / 16; ++k) {
      Chunk left;
      ldmatrix<false>(left.word, queries.at(Fragment::first_row() + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int key = 0; key < s.slice; key += 16) {
        Chunk right;
        ldmatrix<false>(right.word, keys.at(key + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        multiply(scores, key, left, right);
      }
    }
    source.keys.release();

    mask(slice, scores);
    if (float factors[2]; Loop::move_shifts(scores, scales, result.stats, factors)) {
      result.outputs.for_each([&](int r, int /*column*/, float& x) { x *= factors[r]; });
    }
    Loop::exponentiate(scores, scales, result.stats);
    Chunk weights[s.slice / 16];
    Loop::pack(scores, weights);

    const Stage values{source.values.wait()};
#pragma unroll
    for (int k = 0; k < s.slice / 16; ++k) {
#pragma unroll
      for (int channel = 0; channel < s.value_dim; channel += 16) {
        Chunk right;
        ldmatrix<true>(right.word, values.at(16 * k + lane % 16, channel / 8 + lane / 16));
        multiply(result.outputs, channel, weights[k], right);
      }
    }
    source.values.release();
  }
  for (SoftmaxStats& stats : result.stats) stats.sum = team_sum<4>(stats.sum);
  return result;
}

}  // namespace plait::attention
