// The 8-bit types, e4m3 and int8. Compiled for host and device, so that all round alike.
#pragma once

#include "core/base.h"

namespace plait {

/// Of the low byte of `bits`.
PLAIT_INLINE float widen_e4m3(u32 bits) {
  const u32 magnitude = bits & 0x7fU;
  u32 wide = (magnitude << 20) + ((127U - 7U) << 23);
  if (magnitude < 8) wide = bits_of(static_cast<float>(magnitude) * 0x1p-9F);
  if (magnitude == 0x7f) wide = 0x7fc00000U;
  return float_of(wide | (bits & 0x80U) << 24);
}

/// Rounds to nearest even, and saturates at 448. NaN stays NaN.
PLAIT_INLINE u32 narrow_e4m3(float value) {
  const float magnitude = lesser(float_of(bits_of(value) & 0x7fffffffU), 448.0F);
  const u32 bits = bits_of(magnitude);
  u32 byte = 0x7f;
  if (magnitude >= 0x1p-6F) {
    byte = (bits - ((127U - 7U) << 23) + 0x7ffffU + (bits >> 20 & 1)) >> 20;
  } else if (magnitude >= 0) {
    // Floats near 2^14 are 2^-9 apart, so the addition rounds to a subnormal.
    byte = bits_of(magnitude + 0x1p14F) - bits_of(0x1p14F);
  }
  return byte | (bits_of(value) >> 24 & 0x80U);
}

/// Rounds to nearest even, and saturates. NaN becomes 0.
PLAIT_INLINE u32 narrow_int8(float value) {
  // Floats near 1.5 * 2^23 are 1 apart, and their low byte is the integer's.
  return value == value ? bits_of(clamped(value, -128.0F, 127.0F) + 0x1.8p23F) & 0xffU : 0;
}

/// Of a value that is in range.
PLAIT_INLINE u32 narrow_int16(float value) { return bits_of(value + 0x1.8p23F) & 0xffffU; }

}  // namespace plait
