// The CPU's inner loop: one chunk of one unit, as the matrix products of chunked.cuh, in fp32.
#pragma once

#include "ops/mamba/ssd_prefill/params.h"

namespace plait::ssd {

/// Channels are the vector axis. Sizes are padded with zeros: tokens and dstate to multiples of 4,
/// and channels to a multiple of 16.
struct alignas(64) CpuChunk {
  static constexpr int size = 32;

  float state[mamba::max_dstate][tile];
  float x[size][tile];  ///< dt * x on entry; overwritten.
  float y[size][tile];  ///< Receives s . C.
  float B[size][mamba::max_dstate], C[size][mamba::max_dstate];
  float decays[size];
  mamba::ExactDecay total_decay;
  int tokens, dstate, channels;
};

namespace portable {
void scan_chunk(CpuChunk& chunk);
}
namespace avx2 {
void scan_chunk(CpuChunk& chunk);
}

}  // namespace plait::ssd
