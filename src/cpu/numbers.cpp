#include "cpu/numbers.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/quantized.h"

namespace plait::cpu {
namespace {

float quiet(float value) {
  return value == value ? value : std::numeric_limits<float>::quiet_NaN();
}

float widen_bfloat16(u16 bits) { return std::bit_cast<float>(u32{bits} << 16); }

u16 narrow_bfloat16(float value) {
  const u32 bits = std::bit_cast<u32>(quiet(value));
  return static_cast<u16>((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

// The dense case is a loop of its own so that the compiler vectorises it.
template <class Stored, class Convert>
void read_run(const char* from, i64 stride, int count, float* to, Convert convert) {
  const auto read = [&](i64 offset) {
    Stored stored;
    std::memcpy(&stored, from + offset, sizeof stored);
    return convert(stored);
  };
  constexpr i64 dense = sizeof(Stored);
  if (stride == 0) {
    std::fill_n(to, count, read(0));
  } else if (stride == dense) {
    for (int i = 0; i < count; ++i) to[i] = read(i * dense);
  } else {
    for (int i = 0; i < count; ++i) to[i] = read(i * stride);
  }
}

template <class Convert>
void write_run(const float* from, int count, char* to, i64 stride, Convert convert) {
  const auto write = [&](int i, i64 offset) {
    const auto stored = convert(from[i]);
    std::memcpy(to + offset, &stored, sizeof stored);
  };
  constexpr i64 dense = sizeof(convert(0));
  if (stride == dense) {
    for (int i = 0; i < count; ++i) write(i, i * dense);
  } else {
    for (int i = 0; i < count; ++i) write(i, i * stride);
  }
}

}  // namespace

float widen_float16(u16 bits) {
  const u32 sign = (bits & 0x8000U) << 16;
  const u32 magnitude = bits & 0x7fffU;
  if (magnitude < 0x400) {  // Subnormal: a count of 2^-24.
    return std::bit_cast<float>(sign |
                                std::bit_cast<u32>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const u32 rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

u16 narrow_float16(float value) {
  const u32 sign = std::bit_cast<u32>(value) >> 16 & 0x8000U;
  const u32 bits = std::bit_cast<u32>(value) & 0x7fffffffU;
  const auto magnitude = std::bit_cast<float>(bits);
  u32 half = 0x7e00;  // NaN
  if (magnitude >= 65520.0F) {
    half = 0x7c00;
  } else if (magnitude >= 0x1p-14F) {
    half = (bits - ((127U - 15U) << 23) + 0xfffU + (bits >> 13 & 1)) >> 13;
  } else if (magnitude >= 0) {
    // Floats near 0.5 are 2^-24 apart, so the addition rounds to a subnormal.
    half = std::bit_cast<u32>(magnitude + 0.5F) - std::bit_cast<u32>(0.5F);
  }
  return static_cast<u16>(sign | half);
}

void widen(DType dtype, const char* from, i64 stride, int count, float* to) {
  if (dtype == DType::float32) {
    read_run<float>(from, stride, count, to, [](float value) { return value; });
  } else if (dtype == DType::bfloat16) {
    read_run<u16>(from, stride, count, to, [](u16 bits) { return widen_bfloat16(bits); });
  } else if (dtype == DType::float16) {
    read_run<u16>(from, stride, count, to, [](u16 bits) { return widen_float16(bits); });
  } else if (dtype == DType::float8_e4m3fn) {
    read_run<u8>(from, stride, count, to, [](u8 bits) { return widen_e4m3(bits); });
  } else if (dtype == DType::int16) {
    read_run<std::int16_t>(from, stride, count, to, [](float value) { return value; });
  } else if (dtype == DType::int8) {
    read_run<std::int8_t>(from, stride, count, to, [](float value) { return value; });
  } else {
    std::fill_n(to, count, 0.0F);
  }
}

void narrow(DType dtype, const float* from, int count, char* to, i64 stride) {
  if (dtype == DType::float32) {
    write_run(from, count, to, stride, [](float value) { return value; });
  } else if (dtype == DType::bfloat16) {
    write_run(from, count, to, stride, [](float value) { return narrow_bfloat16(value); });
  } else if (dtype == DType::float8_e4m3fn) {
    write_run(from, count, to, stride, [](float value) -> u8 { return narrow_e4m3(value); });
  } else if (dtype == DType::int8) {
    write_run(from, count, to, stride, [](float value) -> u8 { return narrow_int8(value); });
  } else if (dtype == DType::int16) {
    write_run(from, count, to, stride, [](float value) -> u16 { return narrow_int16(value); });
  } else {
    write_run(from, count, to, stride, [](float value) { return narrow_float16(value); });
  }
}

void round_to(DType dtype, float* values, int count) {
  if (dtype == DType::bfloat16) {
    std::transform(values, values + count, values,
                   [](float x) { return widen_bfloat16(narrow_bfloat16(x)); });
  } else if (dtype == DType::float16) {
    std::transform(values, values + count, values,
                   [](float x) { return widen_float16(narrow_float16(x)); });
  }
}

void quiet_nans(float* values, int count) { std::transform(values, values + count, values, quiet); }

}  // namespace plait::cpu
