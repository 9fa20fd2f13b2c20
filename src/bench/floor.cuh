// The floor of a memory-bound operation: a kernel that only moves its bytes.
//
// A block reads `chunks` 16-byte chunks for each thread, and writes them to each destination.
#pragma once

#include "bench/floor_params.h"
#include "device/grid.cuh"
#include "device/memory.cuh"

namespace plait::bench {

template <Config c>
PLAIT_INLINE void floor(const Params& p) {
  const i64 first = (i64{grid_across()} * c.chunks * c.threads() + thread_id()) * 16;
  constexpr i64 step = 16L * c.threads();
  const int row = grid_item();
  Chunk chunks[c.chunks];
#pragma unroll
  for (int i = 0; i < c.chunks; ++i) {
    if (first + i * step < p.bytes) chunks[i] = load_chunk<16>(p.from.at(row) + first + i * step);
  }
#pragma unroll 1
  for (int copy = 0; copy < p.copies; ++copy) {
#pragma unroll
    for (int i = 0; i < c.chunks; ++i) {
      chunks[i].word[0] ^= 1;
      if (first + i * step < p.bytes) store_chunk<16>(p.to.at(row, copy) + first + i * step, chunks[i]);
    }
  }
}

}  // namespace plait::bench
