// The stored types as raw bits, and their conversions. Narrowing rounds to nearest even.
#pragma once

#include "core/quantized.h"

namespace plait {

/// Element `index` of those that `word` holds.
template <DType dtype>
PLAIT_INLINE float widen(u32 word, int index = 0) {
  if constexpr (dtype == DType::float16) {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(word >> 16 * index)));
    return value;
  } else if constexpr (dtype == DType::bfloat16) {
    return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000U);
  } else if constexpr (dtype == DType::float8_e4m3fn) {
    return widen_e4m3(word >> 8 * index);
  } else if constexpr (dtype == DType::int16) {
    // With 0x4b above it, an unsigned integer is the float 2^23 larger. A conversion is slower.
    return __uint_as_float(__byte_perm(word ^ 0x80008000U, 0x4b000000U, 0x7410 + 0x22 * index)) -
           (0x1p23F + 0x1p15F);
  } else if constexpr (dtype == DType::int8) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080U, 0x4b000000U, 0x7440 + index)) -
           (0x1p23F + 0x1p7F);
  } else {
    static_assert(dtype == DType::float32 || dtype == DType::none);
    return __uint_as_float(word);
  }
}

/// Two elements, from the bottom of a word; fp32 has room for `low` alone.
template <DType dtype>
PLAIT_INLINE u32 narrow(float low, float high = 0) {
  u32 word = __float_as_uint(low);
  if constexpr (dtype == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (dtype == DType::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (dtype == DType::float8_e4m3fn) {
    word = narrow_e4m3(low) | narrow_e4m3(high) << 8;
  } else if constexpr (dtype == DType::int8) {
    word = narrow_int8(low) | narrow_int8(high) << 8;
  } else if constexpr (dtype == DType::int16) {
    word = narrow_int16(low) | narrow_int16(high) << 16;
  }
  return word;
}

/// NVRTC 12.0 has the instruction for e4m3 from sm_90 only.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 && __CUDA_ARCH__ < 900
inline constexpr bool assembles_e4m3 = false;
#else
inline constexpr bool assembles_e4m3 = true;
#endif

/// Four 8-bit elements as two words of fp16, exactly: bytes 0 and 1, then 2 and 3; or if
/// `interleaved`, 0 and 2, then 1 and 3. `native` uses sm_89's instruction for e4m3; without it, an
/// e4m3 NaN becomes 480.
template <DType dtype, bool interleaved, bool native>
PLAIT_INLINE void bytes_to_float16(u32 bytes, u32& first, u32& second) {
  if constexpr (dtype == DType::int8) {
    // With 0x64 above it, byte b is the fp16 number 1024 + b.
    const auto convert = [&](u32 places) {
      u32 pair = __byte_perm(bytes ^ 0x80808080U, 0x64646464U, places);
      asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480U));
      return pair;
    };
    first = convert(interleaved ? 0x4240 : 0x4140);
    second = convert(interleaved ? 0x4341 : 0x4342);
  } else if constexpr (native && assembles_e4m3) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
        " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(first), "=r"(second)
        : "r"(interleaved ? __byte_perm(bytes, 0, 0x3120) : bytes));
  } else {
    // With a zero after its sign, an e4m3 number is the fp16 number 256 times smaller.
    const auto convert = [&](u32 places) {
      const u32 high = __byte_perm(bytes, 0, places);
      u32 pair = (high & 0x80008000U) | (high >> 1 & 0x3f803f80U);
      asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
      return pair;
    };
    first = convert(interleaved ? 0x2404 : 0x1404);
    second = convert(interleaved ? 0x3414 : 0x3424);
  }
}

/// The 16-bit integer whose bytes are number `index` of `high` and of `low`.
PLAIT_INLINE int joined_bytes(u32 high, u32 low, int index) {
  int joined = 0;  // A selector's fourth bit repeats that byte's sign.
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(joined)
      : "r"(low), "r"(high), "r"(0xcc40 + 0x1111 * index));
  return joined;
}

/// The second and the first bytes of four integers, each as a word.
PLAIT_INLINE void split_bytes(const u32 (&integers)[4], u32& high, u32& low) {
  const u32 left = __byte_perm(integers[0], integers[1], 0x5140);
  const u32 right = __byte_perm(integers[2], integers[3], 0x5140);
  high = __byte_perm(left, right, 0x7632);
  low = __byte_perm(left, right, 0x5410);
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

/// `condition ? a : b`, which stays a select between registers.
PLAIT_INLINE float selected(bool condition, float a, float b) {
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p;}"
      : "+f"(a)
      : "f"(b), "r"(static_cast<u32>(condition)));
  return a;
}

/// Unlike `fmaxf`, it is NaN if either is.
PLAIT_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Of two pairs of bf16, where those of `largest` are not negative. A NaN is passed over.
PLAIT_INLINE u32 max_magnitudes(u32 largest, u32 pair) {
  asm("{.reg .b32 size; abs.bf16x2 size, %1; max.bf16x2 %0, %0, size;}"
      : "+r"(largest)
      : "r"(pair));
  return largest;
}

/// `value` as `dtype` would hold it.
template <DType dtype>
PLAIT_INLINE float rounded_to(float value) {
  return widen<dtype>(narrow<dtype>(value));
}

/// Transposes the square of elements whose rows are the chunks `square(0)`, `square(1)` and so on.
template <DType dtype, class Square>
PLAIT_INLINE void transpose(Square square) {
  constexpr int size = chunk_elements<dtype>;
  Chunk from[size];
#pragma unroll
  for (int i = 0; i < size; ++i) from[i] = square(i);
#pragma unroll
  for (int i = 0; i < size; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (size == 4) {
        square(i).word[j] = from[j].word[i];
      } else {
        square(i).word[j] = __byte_perm(from[2L * j].word[i / 2], from[2 * j + 1].word[i / 2],
                                        i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }
}

/// An even number of elements, from the start of a chunk.
template <DType dtype, int count>
PLAIT_INLINE Chunk narrow(const float (&values)[count]) {
  constexpr int step = dtype == DType::float32 ? 1 : 2;
  constexpr int bits = 8 * size_of(dtype);
  Chunk chunk{};
#pragma unroll
  for (int i = 0; i < count; i += step) {
    chunk.word[i * bits / 32] |= narrow<dtype>(values[i], values[i + step - 1]) << i * bits % 32;
  }
  return chunk;
}

}  // namespace plait
