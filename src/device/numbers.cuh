// fp32, bf16 and fp16 as raw bits, and their conversions. Narrowing rounds to nearest even.
#pragma once

#include "core/base.h"

namespace plait {

/// Element `index` of the one or two that `word` holds.
template <DType dtype>
PLAIT_INLINE float widen(u32 word, int index = 0) {
  if constexpr (dtype == DType::float16) {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(word >> 16 * index)));
    return value;
  } else if constexpr (dtype == DType::bfloat16) {
    return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000U);
  } else {
    static_assert(dtype == DType::float32 || dtype == DType::none);
    return __uint_as_float(word);
  }
}

/// One word of elements; fp32 has room for `low` alone.
template <DType dtype>
PLAIT_INLINE u32 narrow(float low, float high = 0) {
  u32 word = __float_as_uint(low);
  if constexpr (dtype == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (dtype == DType::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// 16 bytes, the widest access that a thread can make.
struct alignas(16) Chunk {
  u32 word[4];
};

template <DType dtype>
inline constexpr int chunk_elements = 16 / greater(size_of(dtype), 1);

template <DType dtype>
PLAIT_INLINE void widen(const Chunk& chunk, float (&values)[chunk_elements<dtype>]) {
  constexpr int per_word = chunk_elements<dtype> / 4;
#pragma unroll
  for (int i = 0; i < chunk_elements<dtype>; ++i) {
    values[i] = widen<dtype>(chunk.word[i / per_word], i % per_word);
  }
}

template <DType dtype>
PLAIT_INLINE Chunk narrow(const float (&values)[chunk_elements<dtype>]) {
  constexpr int per_word = chunk_elements<dtype> / 4;
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    chunk.word[i] = narrow<dtype>(values[i * per_word], values[(i + 1) * per_word - 1]);
  }
  return chunk;
}

}  // namespace plait
