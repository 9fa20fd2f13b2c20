// Gates in fp32, finite for every finite input. Compiled for host and device.
#pragma once

#include "core/base.h"

#if !defined(__CUDACC_RTC__)
#include <cmath>
#endif

namespace plait {

inline constexpr float log2_e = 1.44269504F;

#if defined(__CUDACC_RTC__)

// Gates lie on a decode step's critical path, so they use the hardware's exp2 and log2 directly.
// Each stays within 2e-6 of float64, relatively, for arguments up to 20 in size.

PLAIT_INLINE float power_of_2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

PLAIT_INLINE float log_2(float x) {
  float result = 0;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

PLAIT_INLINE float exponential(float x) { return power_of_2(x * log2_e); }

/// For x >= 0. Near 0, where forming 1 + x would lose x's digits, it is the Taylor series.
PLAIT_INLINE float log_one_plus(float x) {
  const float log2 = log_2(1.0F + x);
  float series = 0;
#pragma unroll
  for (int term = 8; term > 0; --term) series = fmaf(series, -x, 1.0F / static_cast<float>(term));
  return x < 0.1875F ? series * x : log2 * 0.693147181F;
}

PLAIT_INLINE float quotient(float a, float b) { return __fdividef(a, b); }

PLAIT_INLINE float inverse_root(float x) {
  float result = 0;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#else

PLAIT_INLINE float power_of_2(float x) { return std::exp2(x); }
PLAIT_INLINE float log_2(float x) { return std::log2(x); }
PLAIT_INLINE float exponential(float x) { return std::exp(x); }
PLAIT_INLINE float log_one_plus(float x) { return std::log1p(x); }
PLAIT_INLINE float quotient(float a, float b) { return a / b; }
PLAIT_INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }

#endif

/// Above 20, log(1 + e^x) rounds to x.
PLAIT_INLINE float softplus(float x) {
  const float smooth = log_one_plus(exponential(x));
  return x > 20.0F ? x : smooth;
}

PLAIT_INLINE float sigmoid(float x) { return quotient(1, 1.0F + exponential(-x)); }
PLAIT_INLINE float silu(float x) { return quotient(x, 1.0F + exponential(-x)); }

}  // namespace plait
