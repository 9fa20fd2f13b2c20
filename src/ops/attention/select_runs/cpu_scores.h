// The scores of a few keys for a few queries: the CPU's inner loop.
#pragma once

#include "ops/attention/select_runs/params.h"

namespace plait::selection {

struct CpuScores {
  static constexpr int keys = 8;

  DType dtype;
  int heads, head_dim, tokens;
  const float* q;       ///< [token, head, channel]
  const char* k[keys];  ///< Null for a key that reads as zero.
  float* scores;        ///< [token, key]
  i64 token_stride;
};

namespace portable {
void score_keys(const CpuScores& work);
}
namespace avx2 {
void score_keys(const CpuScores& work);
}

}  // namespace plait::selection
