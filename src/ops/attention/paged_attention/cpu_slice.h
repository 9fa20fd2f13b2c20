// One slice of keys against one tile's rows: the CPU's inner loop.
#pragma once

#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

/// The CPU shares work out as a GPU of this size would, so its threads do not change the result.
inline constexpr int cpu_blocks = 64;

struct CpuSlice {
  static constexpr int keys = 16;
  static constexpr int max_rows = 32;

  DType dtype;
  int head_dim, value_dim, rows;
  float soft_cap;  ///< In base 2, like the logits; or 0.
  /// Null for a key that reads as zero.
  struct Rows {
    const char *k[keys], *v[keys];
  } stored;
  /// Bit i is set if the row sees key i.
  u32 visible[max_rows];
  SoftmaxStats stats[max_rows];
  /// Scaled, so that a product with a key is a logit.
  alignas(64) float q[max_rows][max_head_dim];
  alignas(64) float outputs[max_rows][max_head_dim];
};

namespace portable {
void attend_slice(CpuSlice& slice);
}
namespace avx2 {
void attend_slice(CpuSlice& slice);
}

}  // namespace plait::attention
