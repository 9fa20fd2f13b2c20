// The running maximum and sum of an online softmax. Compiled for host and device.
#pragma once

#include "core/activations.h"

namespace plait::attention {

/// The shift of a row that has seen no key. It is finite, so that differences of shifts are too.
inline constexpr float empty_shift = -1e30F;
inline constexpr float largest_shift = 0x1.fffffep127F;

/// A row's shift need not follow its largest logit, so it seldom moves: a new one gives that logit
/// the weight 2^7, and stands until a weight would pass 2^15. Weights then fit fp16, and keep all
/// their digits down to 2^-21 of the largest.
inline constexpr float fresh_log2_weight = 7;
inline constexpr float largest_log2_weight = 15;

/// FlashAttention's m and l, in base 2: `sum` is that of 2^(logit - shift). The shift need only be
/// near the row's largest logit.
struct alignas(8) SoftmaxStats {
  float shift, sum;

  /// A sink is a key whose value is zero. Minus infinity stands for none. Plus infinity goes into
  /// the sum, since shifts must stay finite.
  static PLAIT_INLINE SoftmaxStats of_sink(float logit) {
    const float shift = logit * log2_e;
    if (shift == infinity()) return {largest_shift, infinity()};
    return {greater(shift, empty_shift), shift <= empty_shift ? 0.0F : 1.0F};
  }

  /// What brings sums at another's shift to this one.
  PLAIT_INLINE float factor_for(const SoftmaxStats& other) const {
    return power_of_2(other.shift - shift);
  }

  /// Zero for a row that saw nothing.
  PLAIT_INLINE float reciprocal() const { return sum == 0 ? 0 : quotient(1, sum); }

  PLAIT_INLINE float log_sum_exp() const { return (shift + log_2(sum)) * (1 / log2_e); }
};

}  // namespace plait::attention
