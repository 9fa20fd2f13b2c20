// The gated RMSNorm, stated once for kernels and for the CPU. With g = silu(z) or sigmoid(z):
//
//   y = weight * (x * g) / sqrt(mean((x * g)^2) + eps)     if the gate comes first
//   y = weight * g * x / sqrt(mean(x^2) + eps)             if the norm does
#pragma once

#include "core/activations.h"

namespace plait::norm {

struct Rule {
  bool gated, sigmoid, norm_first;

  /// An element as it enters the mean, and what is left to multiply it by afterwards.
  template <class T>
  struct Split {
    T value, factor;
  };

  /// T is a float, or a vector of them on the CPU, and `sigmoid_of` takes one.
  template <class T, class Sigmoid>
  PLAIT_INLINE T gate(const T& z, Sigmoid sigmoid_of) const {
    const T one = T{} + 1;
    return gated ? sigmoid_of(z) * (sigmoid ? one : z) : one;
  }

  PLAIT_INLINE float gate(float z) const {
    return gate(z, [](float value) { return plait::sigmoid(value); });
  }

  template <class T>
  PLAIT_INLINE Split<T> split(const T& x, const T& gate) const {
    return norm_first ? Split<T>{x, gate} : Split<T>{x * gate, T{} + 1};
  }
};

PLAIT_INLINE float inverse_rms(float sum_of_squares, int count, float eps) {
  return inverse_root(sum_of_squares * (1 / static_cast<float>(count)) + eps);
}

}  // namespace plait::norm
