// Conversions between fp32 and the stored types, on the CPU. Narrowing rounds to nearest
// even.
#pragma once

#include "core/base.h"

namespace plait::cpu {

float widen_float16(u16 bits);
u16 narrow_float16(float value);

/// Reads `count` elements that lie `stride` bytes apart. An absent tensor reads as zeros.
void widen(DType dtype, const char* from, i64 stride, int count, float* to);

inline float read(DType dtype, const char* from) {
  float value = 0;
  widen(dtype, from, 0, 1, &value);
  return value;
}

/// Writes `count` elements `stride` bytes apart.
void narrow(DType dtype, const float* from, int count, char* to, i64 stride);

/// Leaves each value as `dtype` would hold it.
void round_to(DType dtype, float* values, int count);

/// Clears the payload of each NaN. Vector code may then round to bf16 with an integer add, which
/// would carry a full payload into the sign and turn the NaN into zero.
void quiet_nans(float* values, int count);

}  // namespace plait::cpu
