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
  const i64 first = (i64{grid_across()} * c.chunks * Config::threads() + thread_id()) * 16;
  constexpr i64 step = 16L * Config::threads();
  char* from = (c.in_place ? p.from.data : p.from.at(grid_item())) + first;
  Chunk chunks[c.chunks];
#pragma unroll
  for (int i = 0; i < c.chunks; ++i) chunks[i] = load_chunk<16, c.streaming>(from + i * step);
#pragma unroll
  for (int i = 0; i < (c.two_sources ? c.chunks : 0); ++i) {
    const Chunk other = load_chunk<16, c.streaming>(p.also.at(grid_item()) + first + i * step);
    for (int j = 0; j < 4; ++j) chunks[i].word[j] ^= other.word[j];
  }
  if constexpr (c.read_only) {
    u32 digest = 0;
#pragma unroll
    for (const Chunk& chunk : chunks) {
      digest ^= chunk.word[0] ^ chunk.word[1] ^ chunk.word[2] ^ chunk.word[3];
    }
    if (digest == 0x9e3779b9U) asm volatile("nanosleep.u32 0;");  // So that the loads are kept.
    return;
  }
#pragma unroll 1
  for (int copy = 0; copy < (c.in_place ? 1 : p.copies); ++copy) {
    char* to = c.in_place ? from : p.to.at(grid_item(), copy) + first;
#pragma unroll
    for (int i = 0; i < c.chunks; ++i) {
      chunks[i].word[0] ^= 1;
      store_chunk<16, c.streaming>(to + i * step, chunks[i]);
    }
  }
}

}  // namespace plait::bench
