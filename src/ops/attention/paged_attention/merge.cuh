// Adds up the parts of each tile that was split, in a fixed order, and writes its rows.
//
// Bound by latency. Each of a tile's n parts has a block, which finishes one n-th of the outputs from
// all the parts, so the work stays spread however few the tiles. A lane requests four channels of a
// batch of parts at once; more parts take more layers of a warp's lanes.
#pragma once

#include "device/grid.cuh"
#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

/// Nine, so that 16 layers take a part from each of an H100's 132 multiprocessors.
inline constexpr int merge_batch = 9;

/// Nothing, unless `live`. A branch would make each load wait for the one before.
PLAIT_INLINE Partial load_partial(const Weight* weight, const float* values, bool live) {
  Partial loaded;
  float* to = loaded.channels.values;
  asm volatile(
      "{.reg .pred live; setp.ne.b32 live, %8, 0;"
      " @live ld.global.v2.f32 {%0, %1}, [%6]; @live ld.global.v4.f32 {%2, %3, %4, %5}, [%7];}"
      : "+f"(loaded.weight.level), "+f"(loaded.weight.sum), "+f"(to[0]), "+f"(to[1]), "+f"(to[2]),
        "+f"(to[3])
      : "l"(weight), "l"(values), "r"(live ? 1 : 0));
  return loaded;
}

/// Over the lanes that are a multiple of `width` apart.
PLAIT_INLINE Partial sum_over_layers(const Partial& mine, int width) {
  const auto reduce = [&](auto combine, auto&... value) {
#pragma unroll 1
    for (int distance = width; distance < warp_size; distance *= 2) {
      ((value = combine(value, __shfl_xor_sync(whole_warp, value, distance))), ...);
    }
  };
  Weight total = mine.weight;
  reduce([](float a, float b) { return fmaxf(a, b); }, total.level);
  const float factor = total.factor_for(mine.weight);
  total.sum *= factor;
  Channels sum = mine.channels.times(factor);
  reduce([](float a, float b) { return a + b; }, total.sum, sum.values[0], sum.values[1],
         sum.values[2], sum.values[3]);
  return {total, sum};
}

template <Config c, int batch>
PLAIT_INLINE void merge_share(const Params& p, const Label& label) {
  constexpr u32 across = c.head_dim / Channels::count;
  constexpr i64 stride = c.part_bytes();
  const int layer_bits = batch < merge_batch ? 0 : lesser(32 - __clz((label.parts - 1) / batch), 4);
  const int width = warp_size >> layer_bits;
  const int layer = (lane_id() << layer_bits) / warp_size;
  const int first_slot = slot_of(static_cast<int>(grid_across() / 2), label.part) - label.part;
  const u32 items = label.tile.rows * c.heads * across;

#pragma unroll 1
  for (u32 first = (warp_id() * label.parts + label.part) * width; first < items;
       first += c.warps * label.parts * width) {
    const u32 item = first + (lane_id() & (width - 1));
    const int channel = static_cast<int>(item % across * Channels::count);
    const int head = static_cast<int>(item / across % c.heads);
    const int row = static_cast<int>(item / across / c.heads);
    Partial partials[batch + 1];
#pragma unroll 1
    for (int part = layer * batch; part < (item < items ? label.parts : 0); part += batch << layer_bits) {
      const PartRow from = part_row(c, p, first_slot + part, head, row);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        partials[i] = load_partial(from.weight + i * stride / sizeof(Weight),
                                   from.values + channel + i * stride / sizeof(float),
                                   part + i < label.parts);
      }
      partials[batch] = sum_of(partials);
      if (batch < merge_batch) break;
    }
    const Partial sum = layer_bits > 0 ? sum_over_layers(partials[batch], width) : partials[batch];
    if (layer == 0 && item < items) write_output<c>(p, place_of(c, label.tile, head, row), channel, sum);
  }
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  const Label* address = here(p.labels + grid_across());
  release_next_kernel();
  wait_for_previous_kernel();
  const Label label = *address;
  if (label.parts == 0) return;
  label.parts <= 3 ? merge_share<c, 3>(p, label) : merge_share<c, merge_batch>(p, label);
}

}  // namespace plait::attention
