// One warp's tensor cores, on any architecture from sm_80.
//
// Of an 8 x 8 matrix, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
#pragma once

#include "device/grid.cuh"

namespace plait {

/// Four 8 x 8 matrices of 16-bit elements from shared memory. Lane l gives the `address` of row
/// l % 8 of matrix l / 8.
template <bool transpose>
PLAIT_INLINE void ldmatrix(u32* word, u32 address) {
  if constexpr (transpose) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(address)
                 : "memory");
  }
}

/// An 8 x 8 matrix of 16-bit elements.
PLAIT_INLINE u32 transposed_block(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// What the lane with this one's columns has, on `row` of an 8 x 8 matrix.
PLAIT_INLINE float from_row(float value, int row) {
  // The mask 3 keeps the low bits of this lane's number.
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x31f, 0xffffffff;" : "+f"(value) : "r"(4 * row));
  return value;
}

/// The reverse of `ldmatrix`.
template <bool transpose = false>
PLAIT_INLINE void stmatrix(u32 address, const u32* word) {
#if __CUDA_ARCH__ >= 900
  if constexpr (transpose) {
    asm volatile(
        "stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
                 : "memory");
  }
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 row = __shfl_sync(whole_warp, address, 8 * i + lane_id() / 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + lane_id() % 4 * 4),
                 "r"(transpose ? transposed_block(word[i]) : word[i])
                 : "memory");
  }
#endif
}

/// (`top`; `bottom`) += a * (`b0`; `b1`), a 16 x 16 matrix by a 16 x 8 one. `a` has its quarters
/// down the rows first, and each half of b is transposed.
template <DType dtype>
PLAIT_INLINE void multiply_add(float* top, float* bottom, const u32* a, u32 b0, u32 b1) {
#define PLAIT_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (dtype == DType::bfloat16) {
    PLAIT_MMA("bf16");
  } else {
    PLAIT_MMA("f16");
  }
#undef PLAIT_MMA
}

/// The same for a 16 x 8 matrix by an 8 x 8 one.
template <DType dtype>
PLAIT_INLINE void multiply_add(float* top, float* bottom, const u32* a, u32 b) {
#define PLAIT_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type          \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"     \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1]) \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (dtype == DType::bfloat16) {
    PLAIT_MMA("bf16");
  } else {
    PLAIT_MMA("f16");
  }
#undef PLAIT_MMA
}

/// The same for bytes, a 16 x 32 matrix by a 32 x 8 one. Those of b have a sign.
template <bool signed_a>
PLAIT_INLINE void multiply_add_bytes(int* top, int* bottom, const u32* a, u32 b0, u32 b1) {
#define PLAIT_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1])            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (signed_a) {
    PLAIT_MMA("s8");
  } else {
    PLAIT_MMA("u8");
  }
#undef PLAIT_MMA
}

}  // namespace plait
