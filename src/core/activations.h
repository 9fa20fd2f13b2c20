// Gates in fp32, finite for every finite input. Compiled for host and device.
#pragma once

#include "core/base.h"

#if !defined(__CUDACC_RTC__)
#include <cmath>
#endif

namespace plait {

/// Above 20, log(1 + e^x) rounds to x.
PLAIT_INLINE float softplus(float x) { return x > 20.0F ? x : log1pf(expf(x)); }

PLAIT_INLINE float silu(float x) { return x / (1.0F + expf(-x)); }

}  // namespace plait
