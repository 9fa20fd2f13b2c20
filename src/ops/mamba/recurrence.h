// The Mamba recurrence, stated once for every algorithm and for the CPU:
//
//   dt = clamp(softplus(dt + dt_bias))
//   s  = s * exp(A * dt) + (dt * x) * B
//   y  = (s . C + D * x) * silu(z)
#pragma once

#include "core/activations.h"

namespace plait::mamba {

struct StepRule {
  float low, high;  ///< Infinite with no limit.
  bool softplus;

  PLAIT_INLINE float operator()(float dt, float dt_bias) const {
    dt += dt_bias;
    const float positive = plait::softplus(dt);
    return clamped(softplus ? positive : dt, low, high);
  }
};

PLAIT_INLINE float decay_of(float A, float dt) { return exponential(A * dt); }

/// `input` is dt * x. T is a float, or a vector of them on the CPU.
template <class T>
PLAIT_INLINE T advance(T state, T decay, T input, T B) {
#if defined(__CUDACC_RTC__)
  return fmaf(state, decay, input * B);  // Spelt out, so that every kernel rounds alike.
#else
  return state * decay + input * B;
#endif
}

/// A decay, as `whole + part`. Rounding one near 1 to fp32 errs the same way at every step, which
/// adds up over a long sequence; its distance from 1 keeps all its digits.
struct ExactDecay {
  float whole, part;

  static PLAIT_INLINE ExactDecay of(float log_decay) {
    return log_decay > -0.5F ? ExactDecay{1, expm1f(log_decay)} : ExactDecay{0, expf(log_decay)};
  }

  /// state * decay + added
  template <class T>
  PLAIT_INLINE T advance(T state, T added) const {
    return state * whole + (state * part + added);
  }
};

/// What turns s . C into the output.
struct Readout {
  float skip;  ///< D * x, or 0
  float gate;  ///< silu(z), or 1

  PLAIT_INLINE float operator()(float state_dot_C) const { return (state_dot_C + skip) * gate; }
};

}  // namespace plait::mamba
