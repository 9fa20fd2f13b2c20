// Loads and stores of global memory. They are volatile, so that they are issued in the order
// written and never move above a wait for the previous kernel.
#pragma once

#include "device/numbers.cuh"

namespace plait {

/// An element's raw bits. Widen them later: converting at once would wait for the load.
/// An absent tensor reads as zero.
template <DType dtype>
PLAIT_INLINE u32 load_bits(const char* address) {
  u32 bits = 0;
  if constexpr (size_of(dtype) == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else if constexpr (size_of(dtype) == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

/// Widens what `load_bits` gave, here and no sooner. Left to itself, the compiler moves the
/// conversion up beside the load, where it stalls the loads that follow.
template <DType dtype>
PLAIT_INLINE float widen_loaded(u32 bits) {
  if constexpr (dtype != DType::none) asm volatile("" : "+r"(bits));
  return widen<dtype>(bits);
}

template <DType dtype>
PLAIT_INLINE void store_bits(char* address, u32 bits) {
  if constexpr (size_of(dtype) == 4) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(bits));
  } else {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(bits));
  }
}

template <DType dtype>
PLAIT_INLINE void store_float(char* address, float value) {
  store_bits<dtype>(address, narrow<dtype>(value));
}

PLAIT_INLINE u64 evict_first_policy() {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
PLAIT_INLINE u64 evict_last_policy() {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// The first `bytes` of a chunk, in accesses of `alignment` bytes; the rest is zero.
template <int alignment, int hint = 0>
PLAIT_INLINE Chunk load_chunk(const char* address, int bytes = 16) {
  Chunk chunk{};
#pragma unroll
  for (int offset = 0; offset < 16; offset += alignment) {
    if (offset >= bytes) continue;
    u32* word = chunk.word + offset / 4;
    if constexpr (alignment == 16) {
#define LD(mods) asm volatile("ld.global" mods ".v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3]) : "l"(address))
#define LDP(mods, pol) asm volatile("ld.global" mods ".v4.b32 {%0, %1, %2, %3}, [%4], %5;" : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3]) : "l"(address), "l"(pol))
      if constexpr (hint == 0) LD("");
      if constexpr (hint == 1) LD(".L1::no_allocate");
      if constexpr (hint == 2) LDP(".L1::no_allocate.L2::cache_hint", evict_first_policy());
      if constexpr (hint == 3) LD(".L1::no_allocate.L2::256B");
      if constexpr (hint == 4) LDP(".L1::no_allocate.L2::cache_hint", evict_last_policy());
    } else if constexpr (alignment == 8) {
      asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                   : "=r"(word[0]), "=r"(word[1])
                   : "l"(address + offset));
    } else if constexpr (alignment == 4) {
      *word = load_bits<DType::int32>(address + offset);
    } else {
      *word |= load_bits<DType::int16>(address + offset) << offset % 4 * 8;
    }
  }
  return chunk;
}

/// Stores the first `bytes` of a chunk, in accesses of `alignment` bytes.
template <int alignment, int hint = 0>
PLAIT_INLINE void store_chunk(char* address, const Chunk& chunk, int bytes = 16) {
#pragma unroll
  for (int offset = 0; offset < 16; offset += alignment) {
    if (offset >= bytes) continue;
    const u32* word = chunk.word + offset / 4;
    if constexpr (alignment == 16) {
#define ST(mods) asm volatile("st.global" mods ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]))
#define STP(mods, pol) asm volatile("st.global" mods ".v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]), "l"(pol))
      if constexpr (hint == 0) ST("");
      if constexpr (hint == 1) ST(".L1::no_allocate");
      if constexpr (hint == 2) STP(".L1::no_allocate.L2::cache_hint", evict_first_policy());
    } else if constexpr (alignment == 8) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address + offset), "r"(word[0]),
                   "r"(word[1]));
    } else if constexpr (alignment == 4) {
      store_bits<DType::int32>(address + offset, *word);
    } else {
      store_bits<DType::int16>(address + offset, *word >> offset % 4 * 8);
    }
  }
}

}  // namespace plait
