// wgmma of 64 rows by up to 256 columns. Batches of them begin, commit and wait as in wgmma.cuh.
#pragma once

#include "device/wgmma.cuh"

namespace plait {

/// A matrix of 16-bit elements in shared memory, aligned to 1,024 bytes. Each row is cut into lines
/// of 64 elements, and the matrix lies as [line, row, 128 bytes] with a Panel's swizzle.
template <int rows>
struct SwizzledMatrix {
  static_assert(rows % 8 == 0);
  static constexpr int line_stride = rows * 128;

  u32 address;

  /// Of the row's 16-byte `chunk`.
  PLAIT_INLINE u32 at(u32 row, u32 chunk) const {
    return Panel{address}.at(row, chunk % 8) + chunk / 8 * line_stride;
  }

  /// For step `k` of 16 along a sum that runs along each row.
  PLAIT_INLINE u64 along_rows(int k) const { return descriptor(k / 4 * line_stride + k % 4 * 32); }

  /// Likewise for a sum that runs down each column.
  PLAIT_INLINE u64 down_columns(int k) const { return descriptor(k * 16 * 128); }

 private:
  // Fields count 16 bytes: the address, the stride of lines, and that of eight rows.
  PLAIT_INLINE u64 descriptor(int offset) const {
    constexpr u64 layout = u64{1} << 62 | u64{64} << 32;
    return layout | ((address >> 4) + (line_stride / 16 << 16) + offset / 16);
  }
};

/// Of a warp's 16 rows a lane has two, `r` = 0 and 1, and of each eight columns a pair.
template <int columns>
struct WideAccumulator {
  float value[columns / 8][2][2];  ///< [eight columns, r, column of the pair]

  /// Among the warpgroup's 64.
  static PLAIT_INLINE int row(int r) { return Fragment::row(r); }

  /// The first of this lane's columns.
  static PLAIT_INLINE int first_column() { return Fragment::column(0); }

  /// Calls `visit(r, column - first_column(), value)`. The first two are constants once unrolled.
  template <class Visit>
  PLAIT_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < columns / 2; ++i)
      visit(i / 2 % 2, i / 4 * 8 + i % 2, value[i / 4][i / 2 % 2][i % 2]);
  }

  /// As WarpgroupMma::pin.
  PLAIT_INLINE void pin() {
    for_each([](int /*r*/, int /*column*/, float& x) { asm volatile("" : "+f"(x)); });
  }
};

// clang-format off
#define PLAIT_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLAIT_LIST_32 PLAIT_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLAIT_LIST_64 PLAIT_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26," \
  " %27, %28, %29, %30, %31"
#define PLAIT_LIST_80 PLAIT_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PLAIT_LIST_96 PLAIT_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PLAIT_LIST_128 PLAIT_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58," \
  " %59, %60, %61, %62, %63"
#define PLAIT_LIST_192 PLAIT_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74," \
  " %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92," \
  " %93, %94, %95"
#define PLAIT_LIST_256 PLAIT_LIST_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105," \
  " %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120," \
  " %121, %122, %123, %124, %125, %126, %127"

#define PLAIT_8(m, i) \
  m(to.value[i][0][0]), m(to.value[i][0][1]), m(to.value[i][1][0]), m(to.value[i][1][1])
#define PLAIT_16(m, i) PLAIT_8(m, i), PLAIT_8(m, (i) + 1)
#define PLAIT_64(m, i) PLAIT_16(m, i), PLAIT_16(m, (i) + 2), PLAIT_16(m, (i) + 4), PLAIT_16(m, (i) + 6)
#define PLAIT_SUMS_16(m) PLAIT_16(m, 0)
#define PLAIT_SUMS_32(m) PLAIT_SUMS_16(m), PLAIT_16(m, 2)
#define PLAIT_SUMS_64(m) PLAIT_64(m, 0)
#define PLAIT_SUMS_80(m) PLAIT_SUMS_64(m), PLAIT_16(m, 8)
#define PLAIT_SUMS_96(m) PLAIT_SUMS_80(m), PLAIT_16(m, 10)
#define PLAIT_SUMS_128(m) PLAIT_SUMS_64(m), PLAIT_64(m, 8)
#define PLAIT_SUMS_192(m) PLAIT_SUMS_128(m), PLAIT_64(m, 16)
#define PLAIT_SUMS_256(m) PLAIT_SUMS_192(m), PLAIT_64(m, 24)

#define PLAIT_WGMMA(n, type, mode, operands, ...)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type            \
               " {" PLAIT_LIST_##n "}, " operands ";"                                     \
               : PLAIT_SUMS_##n(mode)                                                     \
               : "l"(right), "n"(accumulate ? 1 : 0), "n"(major == Major::row ? 1 : 0), __VA_ARGS__)
#define PLAIT_STEP(n, ...)                                                                \
  constexpr bool is_bf16 = dtype == DType::bfloat16;                                      \
  if constexpr (is_bf16 && accumulate) PLAIT_WGMMA(n, "bf16", "+f", __VA_ARGS__);         \
  if constexpr (is_bf16 && !accumulate) PLAIT_WGMMA(n, "bf16", "=f", __VA_ARGS__);        \
  if constexpr (!is_bf16 && accumulate) PLAIT_WGMMA(n, "f16", "+f", __VA_ARGS__);         \
  if constexpr (!is_bf16 && !accumulate) PLAIT_WGMMA(n, "f16", "=f", __VA_ARGS__)

// After `n` come the numbers of the operands that follow the sums.
#define PLAIT_WIDTH(n, b, add, transposed, a0, a1, a2, a3)                                \
  template <DType dtype, Major major, bool accumulate>                                    \
  PLAIT_INLINE void wgmma(WideAccumulator<n>& to, const Chunk& left, u64 right) {         \
    PLAIT_STEP(n, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", %" #add ", 1, 1, %" #transposed, \
               "r"(left.word[0]), "r"(left.word[1]), "r"(left.word[2]), "r"(left.word[3])); \
  }                                                                                       \
  template <DType dtype, Major major, bool accumulate>                                    \
  PLAIT_INLINE void wgmma(WideAccumulator<n>& to, u64 left, u64 right) {                  \
    PLAIT_STEP(n, "%" #a0 ", %" #b ", %" #add ", 1, 1, 0, %" #transposed, "l"(left));     \
  }

/// wgmma<dtype, major, accumulate>(to, left, right): to (+)= left * right, for 16 terms of the sum.
/// `left` is in registers, or is `along_rows`. `right` is `down_columns` if `major` is row, and
/// `along_rows` if it is column.
PLAIT_WIDTH(16, 8, 9, 10, 11, 12, 13, 14)
PLAIT_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
PLAIT_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
PLAIT_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
PLAIT_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
PLAIT_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
PLAIT_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
PLAIT_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

#undef PLAIT_WIDTH
#undef PLAIT_STEP
#undef PLAIT_WGMMA
#undef PLAIT_SUMS_256
#undef PLAIT_SUMS_192
#undef PLAIT_SUMS_128
#undef PLAIT_SUMS_96
#undef PLAIT_SUMS_80
#undef PLAIT_SUMS_64
#undef PLAIT_SUMS_32
#undef PLAIT_SUMS_16
#undef PLAIT_64
#undef PLAIT_16
#undef PLAIT_8
#undef PLAIT_LIST_256
#undef PLAIT_LIST_192
#undef PLAIT_LIST_128
#undef PLAIT_LIST_96
#undef PLAIT_LIST_80
#undef PLAIT_LIST_64
#undef PLAIT_LIST_32
#undef PLAIT_LIST_16

}  // namespace plait
