// pool[destination] = pool[source] for each request, with conv windows shifted towards their start.
//
// Bound by memory. A row of blocks owns one request, and strides through its slot in each pool. A
// thread owns all the steps of its units and takes them in order, so a window can shift in place.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/states/copy_states/params.h"

namespace plait::copy {

template <int unit>
PLAIT_INLINE void copy_units(const Params& p, const Copy& copy, const Move& move) {
  constexpr int batch = 4;
  const i64 apart = i64{gridDim.x} * blockDim.x;
  for (i64 first = i64{grid_across()} * blockDim.x + thread_id(); first < copy.to.units;
       first += batch * apart) {
#pragma unroll 1
    for (i64 step = 0; step < move.steps; ++step) {
      const i64 offset = step * copy.step_stride;
      const i64 from = source_offset(p, copy, move, step);
      Chunk chunks[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const i64 index = first + i * apart;
        chunks[i] = load_chunk<unit>(copy.from.at(move.from, index) + from,
                                     index < copy.to.units ? unit : 0);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const i64 index = first + i * apart;
        if (unit == 16 && copy.log_length > 0) {
#pragma unroll
          for (u32& word : chunks[i].word) word = copied_cursor(copy, move, word);
        }
        store_chunk<unit>(copy.to.at(move.to, index) + offset, chunks[i],
                          index < copy.to.units ? unit : 0);
      }
    }
  }
}

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  if (grid_item() >= p.requests) return;
#pragma unroll 1
  for (int i = 0; i < p.count; ++i) {
    const Copy& copy = p.copies[i];
    const Move move = move_of(p, copy, grid_item());
    if (move.steps == 0) continue;
    states::with_unit(copy.to, [&]<int unit>() { copy_units<unit>(p, copy, move); });
  }
}

}  // namespace plait::copy
