// Hopper's asynchronous tensor cores, with the interface of mma.cuh's SynchronousMma.
//
// A batch of products is `begin`, `multiply`..., `commit`. Its registers are not to be touched
// until `wait` has let it through; `pin` on both sides of that keeps the compiler from touching
// them.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/mma.cuh"

namespace plait {

template <DType dtype>
struct WarpgroupMma {
  static constexpr bool asynchronous = true;

  /// `left` is a Packed, or a row-major Panel.
  template <Major major, bool accumulate = true, class Left>
  static PLAIT_INLINE void multiply(Accumulator& to, const Left& left, Panel right) {
    step<major, accumulate>(to, left, 0, right);
#pragma unroll
    for (int k = 1; k < 4; ++k) step<major, true>(to, left, k, right);
  }

  template <Major major>
  static PLAIT_INLINE void store_block(Panel panel, int block, const u32* word) {
    stmatrix<major == Major::column>(detail::own_block<major>(panel, block), word);
  }

  /// Between ordinary writes to a panel and its use by a product or a bulk copy.
  static PLAIT_INLINE void fence_proxy_async() { plait::fence_proxy_async(); }

  static PLAIT_INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static PLAIT_INLINE void commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  /// Until at most `pending` of the latest batches are unfinished.
  template <int pending>
  static PLAIT_INLINE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
  }

  static PLAIT_INLINE void pin(Accumulator& accumulator) {
    Fragment::for_pairs([&](int i) {
      asm volatile("" : "+f"(accumulator.value[i][0]), "+f"(accumulator.value[i][1]));
    });
  }

  static PLAIT_INLINE void pin(Packed& packed) {
    Fragment::for_pairs([&](int i) { packed.word[i] = pin_register(packed.word[i]); });
  }

  template <int from, int to>
  static PLAIT_INLINE void set_max_registers() {
    plait::set_max_registers<from, to>();
  }

 private:
  // For step `k` of 16 along the sum, which runs down the panel's rows or along them.
  static PLAIT_INLINE u64 descriptor(Panel panel, int k, bool down) {
    // 128-byte swizzle, and 1,024 bytes from each 8 rows to the next. Fields count 16 bytes.
    constexpr u64 layout = u64{1} << 62 | u64{64} << 32;
    return layout | ((panel.address >> 4) + (64 << 16) + k * (down ? 16 * 128 : 32) / 16);
  }

  // clang-format off
#define PLAIT_PAIRS(mode, i)                                                            \
  mode(to.value[i][0]), mode(to.value[i][1]), mode(to.value[(i) + 1][0]),               \
  mode(to.value[(i) + 1][1]), mode(to.value[(i) + 2][0]), mode(to.value[(i) + 2][1]),   \
  mode(to.value[(i) + 3][0]), mode(to.value[(i) + 3][1])
#define PLAIT_WGMMA(type, mode, operands, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type              \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
               " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29," \
               " %30, %31}, " operands ";"                                              \
               : PLAIT_PAIRS(mode, 0), PLAIT_PAIRS(mode, 4), PLAIT_PAIRS(mode, 8),      \
                 PLAIT_PAIRS(mode, 12)                                                  \
               : "l"(descriptor(right, k, major == Major::row)), "n"(accumulate ? 1 : 0), \
                 "n"(major == Major::row ? 1 : 0), __VA_ARGS__)
#define PLAIT_STEP(...)                                                                 \
  constexpr bool is_bf16 = dtype == DType::bfloat16;                                      \
  if constexpr (is_bf16 && accumulate) PLAIT_WGMMA("bf16", "+f", __VA_ARGS__);            \
  if constexpr (is_bf16 && !accumulate) PLAIT_WGMMA("bf16", "=f", __VA_ARGS__);           \
  if constexpr (!is_bf16 && accumulate) PLAIT_WGMMA("f16", "+f", __VA_ARGS__);            \
  if constexpr (!is_bf16 && !accumulate) PLAIT_WGMMA("f16", "=f", __VA_ARGS__)
  // clang-format on

  template <Major major, bool accumulate>
  static PLAIT_INLINE void step(Accumulator& to, const Packed& left, int k, Panel right) {
    const u32* a = left.word + 4L * k;
    PLAIT_STEP("{%35, %36, %37, %38}, %32, %33, 1, 1, %34", "r"(a[0]), "r"(a[1]), "r"(a[2]),
               "r"(a[3]));
  }

  template <Major major, bool accumulate>
  static PLAIT_INLINE void step(Accumulator& to, Panel left, int k, Panel right) {
    PLAIT_STEP("%35, %32, %33, 1, 1, 0, %34", "l"(descriptor(left, k, false)));
  }

#undef PLAIT_STEP
#undef PLAIT_WGMMA
#undef PLAIT_PAIRS
};

}  // namespace plait
