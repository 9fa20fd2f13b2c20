// The CPU's inner loop: one chunk of one unit, as the matrix products of chunked.cuh, in fp32.
#pragma once

#include "ops/common/step/params.h"
#include "ops/mamba/ssd_prefill/params.h"

namespace plait::ssd {

// Sizes are padded with zeros: tokens and dstate to multiples of 4, and channels to one of 16.

/// What the units of a group share.
struct alignas(64) CpuChunk {
  static constexpr int size = 32;

  float B[size][step::max_dstate + 16],
      C[size][step::max_dstate + 16];  ///< Padded against cache conflicts.
  float B_transposed[step::max_dstate][size], scores[size][size];  ///< Made by `score_chunk`.
  int tokens, dstate;
};

/// Channels are the vector axis, so the state is transposed. It is cut into strips of 16 channels,
/// since rows a whole unit apart would share a quarter of the nearest cache.
using CpuState = float[tile_size / 16][step::max_dstate][16];

/// One unit's part of a chunk.
struct alignas(64) CpuUnit {
  float x[CpuChunk::size][tile_size];  ///< dt * x on entry; overwritten.
  float y[CpuChunk::size][tile_size];  ///< Receives s . C.
  float decays[CpuChunk::size];
  mamba::ExactDecay total_decay;
  int channels;
};

namespace portable {
void score_chunk(CpuChunk& chunk);
void scan_chunk(const CpuChunk& chunk, CpuUnit& unit, CpuState& state);
}  // namespace portable
namespace avx2 {
void score_chunk(CpuChunk& chunk);
void scan_chunk(const CpuChunk& chunk, CpuUnit& unit, CpuState& state);
}  // namespace avx2

}  // namespace plait::ssd
