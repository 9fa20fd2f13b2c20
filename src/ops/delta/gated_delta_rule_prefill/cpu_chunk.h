// The CPU's inner loop: 16 rows of a state, side by side, through a chunk of tokens.
#pragma once

#include "ops/common/step/params.h"

namespace plait::delta_prefill {

/// Rows are the vector axis, so the state is transposed.
struct alignas(64) CpuStrip {
  float value[step::max_dstate][16];
};

/// One head's, in fp32, with q and k scaled.
struct alignas(64) CpuChunk {
  static constexpr int size = 16;
  /// Padded against cache conflicts.
  using Vectors = float[size][step::max_dstate + 16];

  Vectors k, q, alpha_minus_1;
  Vectors decayed_k;
  Vectors v;  ///< Receives the outputs.
  float beta[size];
  int tokens, key_dim;
};

namespace portable {
void scan_chunk(CpuChunk& chunk, int first_row, CpuStrip& state);
}
namespace avx2 {
void scan_chunk(CpuChunk& chunk, int first_row, CpuStrip& state);
}

}  // namespace plait::delta_prefill
