// Division by a run-time constant in two instructions, not thirty. Compiled for host and device.
#pragma once

#include "core/base.h"

namespace plait {

/// For dividends from 0 to 2^31 - 1.
struct Divisor {
  int value;
  u32 multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 31;
    while (i64{1} << (shift - 31) < value) ++shift;
    return {value, static_cast<u32>(ceil_div<u64>(u64{1} << shift, value)), shift};
  }

  PLAIT_INLINE int quotient(int dividend) const {
    return static_cast<int>(u64{static_cast<u32>(dividend)} * multiplier >> shift);
  }
  PLAIT_INLINE int remainder(int dividend) const { return dividend - quotient(dividend) * value; }
};

}  // namespace plait
