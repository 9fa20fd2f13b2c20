// out = sum of f(i) * O(i) / sum of f(i) * sum(i) * sigmoid(gate),  f(i) = 2^(shift(i) - the
// largest)
//
// over the parts i of each tile that was split, in a fixed order. It also zeroes the rows that no
// sequence owns.
//
// Bound by latency. Each part has some blocks, which take their share of the tile's outputs. A lane
// requests eight channels of up to four parts at once; with more, several lanes share the channels.
#pragma once

#include "ops/attention/sparse_attention/unit.cuh"

namespace plait::sparse {

template <Config c>
PLAIT_INLINE void zero_unowned_rows(const Params& p) {
  constexpr int across = c.value_dim / 8;
  const auto block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  p.batch.packing.for_unowned(block, static_cast<int>(gridDim.x * gridDim.y), [&](i64 token) {
#pragma unroll 1
    for (int i = thread_id(); i < p.cache.heads * c.group * across; i += c.threads()) {
      store_elements<c.output, 8>(p.out.at(0, token, i / across, i % across * 8), {}, p.aligned);
    }
  });
}

/// Over the lanes that are a multiple of `apart` from this one.
PLAIT_INLINE Partial sum_across_lanes(Partial sum, int apart) {
  SoftmaxStats total = sum.stats;
#pragma unroll 1
  for (int distance = apart; distance < warp_size; distance *= 2) {
    total.shift = fmaxf(total.shift, __shfl_xor_sync(whole_warp, total.shift, distance));
  }
  const float factor = total.factor_for(sum.stats);
  sum.stats = {total.shift, sum.stats.sum * factor};
  for (float& value : sum.channels.values) value *= factor;
#pragma unroll 1
  for (int distance = apart; distance < warp_size; distance *= 2) {
    sum.stats.sum += __shfl_xor_sync(whole_warp, sum.stats.sum, distance);
    for (float& value : sum.channels.values) value += __shfl_xor_sync(whole_warp, value, distance);
  }
  return sum;
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  constexpr u32 across = c.value_dim / 8;
  release_next_kernel();
  // The first kernel has waited for those before it, and writes only `out` and the workspace.
  const Unit unit = find_unit<c>(p, grid_item(), true);
  const int lane_bits = merging_lane_bits(unit.parts.value);
  const int width = warp_size >> lane_bits;
  const u32 warp = (unit.part * gridDim.x + grid_across()) * (c.threads() / warp_size) + warp_id();
  const u32 item = warp * width + (lane_id() & (width - 1));
  const int row = static_cast<int>(item / across);
  const i64 channel = item % across * 8L;
  const int first_part = (lane_id() << lane_bits) / warp_size * parts_per_lane;
  const bool live = row < unit.tile.tokens * c.group;
  const bool writes = live && first_part == 0;
  const Chunk gate = writes ? load_gate<c>(p, unit, row, channel) : Chunk{};
  const float scale = writes ? p.v_scale(unit.tile.sequence.index, unit.kv_head) : 0;
  char* to = pin_register(unit.row_in<c>(p.out, row) + 2 * channel);
  const i64 from = part_row<c>(p, unit.slot - unit.part + first_part, row);
  const SoftmaxStats* stats = pin_register(p.stats + from);
  const float* values = pin_register(p.parts + from * c.value_dim + channel);

  const int mine = unit.parts.value - first_part;
  wait_for_previous_kernel();

  if (__any_sync(whole_warp, live)) {
    Partial partials[parts_per_lane];
#pragma unroll
    for (int i = 0; i < parts_per_lane; ++i) {
      const i64 step = i * part_row<c>(p, 1, 0);
      if (live && i < mine) {
        partials[i] = {stats[step],
                       *reinterpret_cast<const Partial::Channels*>(values + step * c.value_dim)};
      }
    }
    const Chunk out = gated_output<c>(sum_across_lanes(sum_of(partials), width), scale, gate);
    if (writes) store_elements<c.output, 8>(to, out, p.aligned);
  }
  if constexpr (c.ragged) zero_unowned_rows<c>(p);
}

}  // namespace plait::sparse
