// Adds up the parts of each tile that was split, in a fixed order, and writes its rows.
//
// Bound by latency. Each of a tile's n parts has a block, which finishes one n-th of the outputs
// from all the parts, so the work stays spread however few the tiles. A lane requests four channels
// of a batch of parts at once; more parts take more layers of a warp's lanes.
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

/// A lane takes `columns` items at a time.
template <Config c, int batch, int columns>
PLAIT_INLINE void merge_share(const Params& p, const Label& label) {
  constexpr u32 across = c.head_dim / Channels::count;
  const int layer_bits = batch < merge_batch ? 0 : lesser(32 - __clz((label.parts - 1) / batch), 4);
  const int width = warp_size >> layer_bits;
  const int layer = (lane_id() << layer_bits) / warp_size;
  const int first_slot = slot_of(static_cast<int>(grid_across() / 2), label.part) - label.part;
  const u32 items = label.tile.rows * c.heads * across;
  const u32 step = c.warps * label.parts * width;
  const auto for_items = [&](u32 first, auto visit) {
#pragma unroll
    for (int column = 0; column < columns; ++column) {
      const u32 item = first + column * step + (lane_id() & (width - 1));
      visit(column, item < items, static_cast<int>(item / across % c.heads),
            static_cast<int>(item / across / c.heads),
            static_cast<int>(item % across * Channels::count));
    }
  };

#pragma unroll 1
  for (u32 first = (warp_id() * label.parts + label.part) * width; first < items;
       first += columns * step) {
    Partial partials[columns][batch + 1];
#pragma unroll 1
    for (int part = layer; part < label.parts; part += batch << layer_bits) {
      for_items(first, [&](int column, bool live, int head, int row, int channel) {
        const PartRow from = part_row(c, p, first_slot + part, head, row);
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const int further = i << layer_bits;
          partials[column][i] = load_partial(from.weight + further,
                                             from.values + channel + further * (c.part_bytes() / 4),
                                             live && part + further < label.parts);
        }
      });
#pragma unroll
      for (auto& column : partials) column[batch] = sum_of(column);
      if (batch < merge_batch) break;
    }
    for_items(first, [&](int column, bool live, int head, int row, int channel) {
      const Partial& mine = partials[column][batch];
      const Partial sum = layer_bits > 0 ? sum_over_layers(mine, width) : mine;
      if (layer == 0 && live) write_output<c>(p, place_of(c, label.tile, head, row), channel, sum);
    });
  }
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  const Label* address = here(p.labels + grid_across());
  release_next_kernel();
  wait_for_previous_kernel();
  const Label label = *address;
  if (label.parts == 0) return;
  constexpr int half_a_tile = c.block_rows() * c.head_dim / Channels::count / 2;
  constexpr int columns = lesser(ceil_div(half_a_tile, c.threads()), 3);
  label.parts <= 3 ? merge_share<c, 3, columns>(p, label)
                   : merge_share<c, merge_batch, 1>(p, label);
}

}  // namespace plait::attention
