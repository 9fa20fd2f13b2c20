// One group: the CPU's inner loop.
#pragma once

#include "ops/norm/config.h"

namespace plait::norm {

/// In fp32, and padded with zeros to a multiple of eight.
struct CpuGroup {
  alignas(64) float x[max_group_size];  ///< Becomes the result.
  alignas(64) float z[max_group_size];
  alignas(64) float weight[max_group_size];
};

namespace portable {
void normalise(CpuGroup& group, const Config& c, float eps);
}
namespace avx2 {
void normalise(CpuGroup& group, const Config& c, float eps);
}

}  // namespace plait::norm
