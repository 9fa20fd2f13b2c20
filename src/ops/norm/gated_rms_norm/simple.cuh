// y = weight * x / sqrt(mean(x^2) + eps) for each group, gated before or after (ops/norm/rule.h).
//
// Bound by memory: x and z are read once, and stay in registers until y is written. A team of lanes
// owns a group, and takes its 16-byte chunks in turn. A team of more than a warp is a whole block.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/norm/gated_rms_norm/params.h"

namespace plait::norm {

template <int lanes>
PLAIT_INLINE float group_sum(float value) {
  if constexpr (lanes <= warp_size) {
    return team_sum<lanes>(value);
  } else {
    auto& sums = shared<float[lanes / warp_size]>();
    value = team_sum<warp_size>(value);
    if (lane_id() == 0) sums[warp_id()] = value;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const float sum : sums) total += sum;
    return total;
  }
}

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  constexpr int count = c.chunks_per_lane();
  constexpr int size = size_of(c.input);
  constexpr int alignment = c.aligned ? 16 : size;
  // A chunk of 16-bit inputs has two of fp32 weights.
  constexpr int weight_size = greater(size_of(c.weight), size);
  constexpr int per_chunk = 16 / weight_size;

  const int index =
      static_cast<int>(grid_across() * (c.threads() / c.lanes) + threadIdx.x / c.lanes);
  const Group group = group_at(c, p, index);
  // Calls `visit(i, channel, elements)`, where `elements` is how many are left from there on.
  const auto for_chunks = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int first = (i * c.lanes + thread_id() % c.lanes) * c.chunk();
      visit(i, i64{group.first_channel} + first, index < p.groups ? c.size - first : 0);
    }
  };
  const auto at = [&](const View<3>& view, i64 channel) {
    return view.at(group.outer, group.inner) + channel * size;
  };
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();

  Chunk x[count];
  Chunk z[count];
  Chunk weights[count][c.chunk() / per_chunk];
  for_chunks([&](int i, i64 channel, int elements) {
    x[i] = load_chunk<alignment, true>(at(p.x, channel), elements * size);
    z[i] = load_chunk<alignment, true>(at(p.z, channel), c.gated ? elements * size : 0);
#pragma unroll
    for (int j = 0; j < c.chunk() / per_chunk; ++j) {
      weights[i][j] = load_chunk<(c.aligned ? 16 : weight_size)>(
          p.weight.data + (channel + i64{j} * per_chunk) * weight_size,
          c.weight == DType::none ? 0 : (elements - j * per_chunk) * weight_size);
    }
  });
  issue_loads_now();

  float y[count][c.chunk()];
  float squares = 0;
  for_chunks([&](int i, i64 /*channel*/, int /*elements*/) {
    float gates[c.chunk()];
    widen<c.input>(x[i], y[i]);
    widen<c.input>(z[i], gates);
#pragma unroll
    for (int j = 0; j < c.chunk(); ++j) {
      const auto [value, factor] =
          c.rule().split(y[i][j], gates[j], [](float gate) { return sigmoid(gate); });
      const u32 word = weights[i][j / per_chunk].word[j % per_chunk * weight_size / 4];
      squares = fmaf(value, value, squares);
      y[i][j] = value * factor * (c.weight == DType::none ? 1 : widen<c.weight>(word, j % 2));
    }
  });

  const float scale = inverse_rms(group_sum<c.lanes>(squares), c.size, p.eps);
  for_chunks([&](int i, i64 channel, int elements) {
#pragma unroll
    for (float& value : y[i]) value *= scale;
    store_chunk<alignment, true>(at(p.out, channel), narrow<c.input>(y[i]), elements * size);
  });
}

}  // namespace plait::norm
