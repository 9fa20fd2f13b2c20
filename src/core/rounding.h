// How a row of fp32 values becomes a small state: by a scale, at random, or both. Compiled for host
// and device.
#pragma once

#include "core/base.h"

namespace plait {

constexpr bool is_scaled(DType state) { return state == DType::int16 || state == DType::int8; }
constexpr float largest_integer(DType state) { return state == DType::int16 ? 32767 : 127; }

/// A row of integers stands for those times `scale`.
struct RowScale {
  float scale, inverse;

  /// From the row's largest magnitude. If that is not finite, the whole row reads as NaN.
  static PLAIT_INLINE RowScale of(DType state, float largest) {
    if (!(largest < infinity())) return {infinity(), 0};
    if (largest < 1e-30F) return {0, 0};  // Its inverse would overflow.
    return {largest * (1 / largest_integer(state)), largest_integer(state) / largest};
  }
};

/// Philox 4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), in place.
PLAIT_INLINE void philox(u32 (&words)[4], u64 key, int rounds) {
  auto low = static_cast<u32>(key);
  auto high = static_cast<u32>(key >> 32);
  for (int round = 0; round < rounds; ++round, low += 0x9e3779b9U, high += 0xbb67ae85U) {
    const u64 first = u64{0xd2511f53U} * words[0];
    const u64 second = u64{0xcd9e8d57U} * words[2];
    words[0] = static_cast<u32>(second >> 32) ^ words[1] ^ low;
    words[1] = static_cast<u32>(second);
    words[2] = static_cast<u32>(first >> 32) ^ words[3] ^ high;
    words[3] = static_cast<u32>(first);
  }
}

/// One of the two values of `dtype` around `value`, each as likely as it is near. `draw` has 16
/// bits.
PLAIT_INLINE float round_at_random(DType dtype, float value, u32 draw) {
  const u32 sign = bits_of(value) & 0x80000000U;
  const float size = float_of(bits_of(value) ^ sign);
  // Added to a subnormal of fp16, or to an integer, this puts it where the spacing is its own.
  const float subnormal = size < 0x1p-14F ? 0x1p-14F : 0;
  const float lift = is_scaled(dtype) ? largest_integer(dtype) + 1 : subnormal;
  const int fraction = dtype == DType::int16 ? 8 : 16;
  const int dropped = is_scaled(dtype) ? fraction : 13;
  float rounded = float_of((bits_of(size) + draw) & 0xffff0000U);
  if (dtype != DType::bfloat16) {
    rounded =
        float_of((bits_of(size + lift) + (draw >> (16 - dropped))) >> dropped << dropped) - lift;
  }
  if (is_scaled(dtype)) rounded = lesser(rounded, largest_integer(dtype));
  return size < infinity() ? float_of(bits_of(rounded) | sign) : value;
}

/// For eight values, of which the first is element `index` of its state. They are part of the
/// counter, so draws differ between steps, layers and sequences even while the seed stays, and do
/// not depend on slots or batches.
PLAIT_INLINE void round_eight_at_random(DType dtype, float* values, u32 index, u64 seed,
                                        int rounds) {
  u32 words[4] = {index, 0, 0, 0};
  for (int i = 0; i < 8; ++i) words[1 + i % 3] += bits_of(values[i]);
  philox(words, seed, rounds);
  for (int i = 0; i < 8; ++i)
    values[i] = round_at_random(dtype, values[i], words[i / 2] >> i % 2 * 16 & 0xffffU);
}

}  // namespace plait
