// The CPU's inner loop: one token of a run of channels, in fp32.
#pragma once

#include "ops/conv/params.h"

namespace plait::conv {

/// Lines are read and written in whole multiples of eight channels.
struct CpuFilter {
  static constexpr int max_channels = 256;

  alignas(32) float weight[max_width][max_channels];
  alignas(32) float bias[max_channels];
  int channels, width;
  bool silu;
};

// `inputs` has a line for each weight, oldest first.
namespace portable {
void convolve(const CpuFilter& filter, const float* const* inputs, float* y);
}
namespace avx2 {
void convolve(const CpuFilter& filter, const float* const* inputs, float* y);
}

}  // namespace plait::conv
