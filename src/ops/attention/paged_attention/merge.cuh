// Adds up the parts of each tile that was split, in a fixed order, and writes its rows.
//
// Bound by latency. A tile in n parts has n slots of the workspace, and each slot's blocks finish
// one n-th of its outputs from all the parts, so the work stays spread however few the tiles. A
// team of lanes shares the parts of eight channels.
#pragma once

#include "device/grid.cuh"
#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

PLAIT_INLINE Partial from_lane_away(const Partial& mine, int distance) {
  const auto swap = [&](float value) { return __shfl_xor_sync(whole_warp, value, distance); };
  Partial theirs{{swap(mine.weight.level), swap(mine.weight.sum)}};
#pragma unroll
  for (int i = 0; i < Partial::channels; ++i) theirs.values[i] = swap(mine.values[i]);
  return theirs;
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  constexpr int across = c.head_dim / Partial::channels;
  constexpr int batch = 4;  // Parts that a lane requests at once.
  release_next_kernel();
  wait_for_previous_kernel();
  const Label label = p.labels[grid_item()];
  if (label.parts == 0) return;

  const int first_block = grid_item() / 2 - label.part;
  const int items = label.tile.rows * c.heads * across;
  const int share = ceil_div(items, label.parts);
  const int end = lesser((label.part + 1) * share, items);
  const int lanes = lesser(ceil_pow2(ceil_div(label.parts, batch)), warp_size);
  const int shift = count_ones(lanes - 1);
  const int thread = static_cast<int>(grid_across()) * c.threads() + thread_id();
  const int step = static_cast<int>(gridDim.x) * c.threads() >> shift;

#pragma unroll 1
  for (int item = label.part * share + (thread >> shift); __any_sync(whole_warp, item < end);
       item += step) {
    const int channel = item % across * Partial::channels;
    const int head = item / across % c.heads;
    const int row = item / across / c.heads;
    const int parts = item < end ? label.parts : 0;
    Partial sum;
#pragma unroll 1
    for (int first = thread & (lanes - 1); first < parts; first += batch * lanes) {
      Partial loaded[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int part = first + i * lanes;
        const PartRow from = part_row(c, p, slot_of(first_block + part, part), head, row);
        if (part < parts) loaded[i] = load_partial(from.weight, from.values + channel);
      }
#pragma unroll
      for (const Partial& partial : loaded) sum.add(partial);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      sum.add(from_lane_away(sum, distance));
    if (item < end && (thread & (lanes - 1)) == 0) {
      write_output<c>(p, place_of(c, label.tile, head, row), channel, sum);
    }
  }
}

}  // namespace plait::attention
