// Integer types and helpers for host and device. NVRTC has no standard library, so none is used.
#pragma once

#include "plait/dtype.h"

#if defined(__CUDACC_RTC__)
#define PLAIT_INLINE __forceinline__
#else
#define PLAIT_INLINE inline __attribute__((always_inline))
#endif

// Lists a kernel config's fields, in order, for the text and the key of its instantiation.
// A field may be another config, and a base comes first, as `Base(*this)`. runtime/kernel.h refuses
// to compile a list that misses one.
#define PLAIT_FIELDS(...)                                  \
  static constexpr const char* field_names = #__VA_ARGS__; \
  template <class Visitor>                                 \
  constexpr auto visit(Visitor visitor) const {            \
    return visitor(__VA_ARGS__);                           \
  }

namespace plait {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long;
using u64 = unsigned long;
static_assert(sizeof(i64) == 8);

#if defined(__CUDACC_RTC__)
PLAIT_INLINE int count_ones(u32 bits) { return __popc(bits); }
PLAIT_INLINE int bit_width(u32 bits) { return 32 - __clz(static_cast<int>(bits)); }
PLAIT_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
PLAIT_INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
#else
PLAIT_INLINE int count_ones(u32 bits) { return __builtin_popcount(bits); }
PLAIT_INLINE int bit_width(u32 bits) { return bits == 0 ? 0 : 32 - __builtin_clz(bits); }
PLAIT_INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
PLAIT_INLINE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
#endif

PLAIT_INLINE float infinity() { return float_of(0x7f800000U); }

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

/// A NaN `value` stays NaN.
template <class T>
constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
constexpr T ceil_pow2(T a) {
  T power = 1;
  while (power < a) power *= 2;
  return power;
}

}  // namespace plait
