// Adds up the parts of each tile that was split, in a fixed order, and writes its rows.
//
// Bound by latency. A tile in n parts has n slots of the workspace, and each slot's blocks finish one
// n-th of its outputs from all the parts, so the work stays spread however few the tiles. A thread
// requests four channels of up to eight parts at once; more parts take more layers of threads.
#pragma once

#include "device/grid.cuh"
#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

inline constexpr int merge_batch = 8;

/// Of `read(first)`, `read(first + step)` and so on, below `end`.
template <class Read>
PLAIT_INLINE Partial sum_every(int first, int step, int end, Read read) {
  Partial partials[merge_batch + 1];
#pragma unroll 1
  for (; first < end; first += merge_batch * step) {
    // Reading the first again, and dropping it, keeps branches from between the loads.
#pragma unroll
    for (int i = 0; i < merge_batch; ++i) partials[i] = read(first + i * step < end ? first + i * step : first);
#pragma unroll
    for (int i = 1; i < merge_batch; ++i) {
      if (first + i * step >= end) partials[i] = {};
    }
    partials[merge_batch] = sum_of(partials);
  }
  return partials[merge_batch];
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  struct Layers {
    Channels channels[c.threads()];
    Weight weights[c.threads()];
  };
  static_assert(sizeof(Layers) <= c.shared_bytes());
  constexpr u32 across = c.head_dim / Channels::count;
  auto& exchange = shared<Layers>();
  const int slot = static_cast<int>(blockIdx.y);
  release_next_kernel();
  wait_for_previous_kernel();
  const Label label = p.labels[slot];
  if (label.parts == 0) return;

  const int first_block = slot / 2 - label.part;
  const int layer_bits = lesser(32 - __clz((label.parts - 1) / merge_batch), count_ones(c.threads() / 8 - 1));
  const int layers = 1 << layer_bits;
  const int width = c.threads() >> layer_bits;
  const int layer = thread_id() * layers / c.threads();
  const int column = thread_id() & (width - 1);
  const u32 items = label.tile.rows * c.heads * across;

#pragma unroll 1
  for (u32 first = (grid_across() * label.parts + label.part) * width; first < items;
       first += gridDim.x * label.parts * width) {
    const u32 item = lesser(first + column, items - 1);
    const int channel = static_cast<int>(item % across * Channels::count);
    const int head = static_cast<int>(item / across % c.heads);
    const int row = static_cast<int>(item / across / c.heads);
    Partial sum = sum_every(layer, layers, label.parts, [&](int part) {
      const PartRow from = part_row(c, p, slot_of(first_block + part, part), head, row);
      return Partial{*from.weight, Channels::at(from.values + channel)};
    });
    if (layers > 1) {
      exchange.weights[thread_id()] = sum.weight;
      exchange.channels[thread_id()] = sum.channels;
      __syncthreads();
      if (layer == 0) {
        sum = sum_every(column, width, c.threads(), [&](int thread) {
          return Partial{exchange.weights[thread], exchange.channels[thread]};
        });
      }
    }
    if (layer == 0 && first + column < items) write_output<c>(p, place_of(c, label.tile, head, row), channel, sum);
    if (layers > 1) __syncthreads();
  }
}

}  // namespace plait::attention
