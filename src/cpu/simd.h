// Vectors for files named *_simd.cpp, which are compiled once for each instruction set, with
// PLAIT_ISA naming it. Such a file may use always-inlined code and plain calls only: the linker
// could give any other inline function's AVX2 copy to the whole library.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/activations.h"
#include "core/quantized.h"
#include "cpu/numbers.h"

namespace plait::cpu {

using Floats = float __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));

/// 16 neighbouring elements in fp32, in the order that is cheapest to reach from their dtype.
struct Strip {
  static constexpr int size = 16;
  Floats first, second;

  static PLAIT_INLINE Strip of(float value) { return {value - Floats{}, value - Floats{}}; }
  PLAIT_INLINE Strip operator+(const Strip& b) const {
    return {first + b.first, second + b.second};
  }
  PLAIT_INLINE Strip operator*(const Strip& b) const {
    return {first * b.first, second * b.second};
  }
};

/// Reorders whole strips of values to match strips read from `dtype`. bf16 splits into even and odd
/// elements with a shift and a mask, and no shuffle.
PLAIT_INLINE void to_strip_order(DType dtype, const float* __restrict from, int count,
                                 float* __restrict to) {
  if (dtype != DType::bfloat16) {
    __builtin_memcpy(to, from, sizeof(float) * count);
    return;
  }
  for (int n = 0; n < count; n += Strip::size) {
    for (int i = 0; i < 8; ++i) {
      to[n + i] = from[n + 2 * i];
      to[n + 8 + i] = from[n + 2 * i + 1];
    }
  }
}

template <class T>
PLAIT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PLAIT_INLINE void store(void* to, const T& value) {
  __builtin_memcpy(to, &value, sizeof value);
}

PLAIT_INLINE Floats splat(float value) { return value - Floats{}; }

PLAIT_INLINE float sum(const Floats& v) {
  using Quad = float __attribute__((vector_size(16)));
  const Quad quad = Quad{v[0], v[1], v[2], v[3]} + Quad{v[4], v[5], v[6], v[7]};
  const Quad pair = quad + Quad{quad[2], quad[3], quad[2], quad[3]};
  return pair[0] + pair[1];
}

PLAIT_INLINE float sum(const Strip& strip) { return sum(strip.first + strip.second); }

PLAIT_INLINE Floats load_float16(const char* from) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  Floats values{};
  for (i64 i = 0; i < 8; ++i) values[i] = widen_float16(load<u16>(from + 2 * i));
  return values;
#endif
}

PLAIT_INLINE void store_float16(char* to, const Floats& values) {
#if defined(__AVX2__)
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  for (i64 i = 0; i < 8; ++i) store(to + 2 * i, narrow_float16(values[i]));
#endif
}

/// Eight elements of one or two bytes, in their own order.
template <DType dtype>
PLAIT_INLINE Floats load_eight(const char* from) {
  if constexpr (dtype == DType::float16) return load_float16(from);
#if defined(__AVX2__)
  if constexpr (dtype == DType::bfloat16) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16));
  }
  const __m128i bytes = _mm_cvtsi64_si128(load<long long>(from));
  if constexpr (dtype == DType::int8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
  // With a zero after its sign, an e4m3 number is the fp16 number 256 times smaller.
  using Halves = short __attribute__((vector_size(16)));
  const auto wide = reinterpret_cast<Halves>(_mm_cvtepi8_epi16(bytes));
  const Halves halves = (wide << 7 & static_cast<short>(0xbf80)) | ((wide & 0x7f) == 0x7f);
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves)) * 256.0F;
#else
  Floats values{};
  for (i64 i = 0; i < 8; ++i) {
    if constexpr (dtype == DType::bfloat16)
      values[i] = float_of(u32{load<u16>(from + 2 * i)} << 16);
    if constexpr (dtype == DType::int8) values[i] = load<signed char>(from + i);
    if constexpr (dtype == DType::float8_e4m3fn) values[i] = widen_e4m3(load<u8>(from + i));
  }
  return values;
#endif
}

/// Within 3e-7, relatively, for x up to 127. It is 0 below -126, and NaN stays NaN.
PLAIT_INLINE Floats powers_of_2(const Floats& x) {
  const Floats shifted = x + 0x1.8p23F;  // Its low bits are the nearest integer.
  const Floats rest = (x - (shifted - 0x1.8p23F)) * 0.693147181F;
  Floats series = splat(1);
#pragma GCC unroll 7
  for (int term = 7; term > 0; --term)
    series = series * rest * (1.0F / static_cast<float>(term)) + 1;
  const auto whole = reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127) << 23);
  return x < -126.0F ? Floats{} : series * whole;
}

PLAIT_INLINE Floats sigmoids(const Floats& x) {
  const Floats power = x * -log2_e;
  return power > 126.0F ? Floats{} : 1 / (1 + powers_of_2(power));
}

template <DType dtype>
PLAIT_INLINE Strip load_strip(const char* from) {
  if constexpr (dtype == DType::bfloat16) {
    const auto words = load<Words>(from);
    return {reinterpret_cast<Floats>(words << 16), reinterpret_cast<Floats>(words & 0xffff0000U)};
  } else if constexpr (dtype == DType::float16) {
    return {load_float16(from), load_float16(from + 16)};
  } else {
    return {load<Floats>(from), load<Floats>(from + 32)};
  }
}

/// For bf16, NaNs must be as `quiet_nans` leaves them.
template <DType dtype>
PLAIT_INLINE void store_strip(char* to, const Strip& strip) {
  if constexpr (dtype == DType::bfloat16) {
    const auto even = reinterpret_cast<Words>(strip.first);
    const auto odd = reinterpret_cast<Words>(strip.second);
    // Truncate both, then add 1 to each half whose cut-off bits, with the tie-break, pass a half.
    using Halves = u16 __attribute__((vector_size(32)));
    using Signed = short __attribute__((vector_size(32)));
    const auto merge = [&](const Words& low, const Words& high) __attribute__((always_inline)) {
#if defined(__AVX2__)
      return reinterpret_cast<Halves>(_mm256_blend_epi16(reinterpret_cast<__m256i>(low),
                                                         reinterpret_cast<__m256i>(high), 0xaa));
#else
      return reinterpret_cast<Halves>((low & 0xffffU) | (high & 0xffff0000U));
#endif
    };
    const Halves kept = merge(even >> 16, odd);
    const Halves cut = merge(even, odd << 16);
    const Signed round_up = reinterpret_cast<Signed>((cut | (kept & 1)) ^ 0x8000) > 0;
    store(to, kept - reinterpret_cast<Halves>(round_up));
  } else if constexpr (dtype == DType::float16) {
    store_float16(to, strip.first);
    store_float16(to + 16, strip.second);
  } else {
    store(to, strip.first);
    store(to + 32, strip.second);
  }
}

/// The first `count` elements; the rest are zero.
template <DType dtype>
PLAIT_INLINE Strip load_strip(const char* from, int count) {
  constexpr u64 bytes = size_of(dtype);
  char padded[Strip::size * bytes] = {};
  __builtin_memcpy(padded, from, count * bytes);
  return load_strip<dtype>(padded);
}

template <DType dtype>
PLAIT_INLINE void store_strip(char* to, const Strip& strip, int count) {
  constexpr u64 bytes = size_of(dtype);
  char padded[Strip::size * bytes];
  store_strip<dtype>(padded, strip);
  __builtin_memcpy(to, padded, count * bytes);
}

}  // namespace plait::cpu
