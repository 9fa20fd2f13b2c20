// Loads and stores of global memory. They are volatile, so that they are issued in the order
// written and never move above a wait for the previous kernel.
#pragma once

#include "core/view.h"
#include "device/numbers.cuh"

namespace plait {

/// For a template argument, where NVRTC 12.6 and older refuse `wanted ? c.field : DType::none`.
constexpr DType only_if(bool wanted, DType dtype) { return wanted ? dtype : DType::none; }

/// An optimisation barrier: `value` is computed no later, and used no sooner, than this point. It
/// costs no instruction. The compiler otherwise moves a load's first use up beside the load, and
/// address arithmetic down beside its use; either way a thread waits for one load before it issues
/// the next.
template <class T>
PLAIT_INLINE T pin_register(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

PLAIT_INLINE Indices::Raw pin_register(Indices::Raw raw) {
  return {pin_register(raw.low), pin_register(raw.high)};
}

/// Keeps the loads above from being put off until their first use, which ptxas does to save
/// registers. It does not wait for them. The whole warp must call it.
PLAIT_INLINE void issue_loads_now() { __syncwarp(); }

/// An element's raw bits. An absent tensor reads as zero.
template <DType dtype>
PLAIT_INLINE u32 load_bits(const char* address) {
  u32 bits = 0;
  if constexpr (size_of(dtype) == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else if constexpr (size_of(dtype) == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  } else if constexpr (size_of(dtype) == 1) {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

/// The writes that this thread has made or seen reach the whole device before its later ones.
PLAIT_INLINE void fence_for_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

/// Brings a line into L2, which is safe even while another kernel writes it: all writes meet there.
PLAIT_INLINE void prefetch_line(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A load of one element, issued by `fetch` and first waited for by `value`. It is zero if it is
/// never fetched, or its tensor is absent.
template <DType dtype>
struct Pending {
  const char* address;
  u32 bits = 0;

  /// As `prefetch_line`. Also fixes the address in a register, so that `fetch` need not work it out
  /// again.
  PLAIT_INLINE void prefetch() {
    if constexpr (dtype != DType::none) asm volatile("prefetch.global.L2 [%0];" : "+l"(address));
  }

  PLAIT_INLINE void fetch() { bits = load_bits<dtype>(address); }

  [[nodiscard]] PLAIT_INLINE float value() const {
    return dtype == DType::none ? 0 : widen<dtype>(pin_register(bits));
  }
};

template <DType dtype>
PLAIT_INLINE void store_bits(char* address, u32 bits) {
  if constexpr (size_of(dtype) == 4) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(bits));
  } else if constexpr (size_of(dtype) == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(bits));
  } else if constexpr (size_of(dtype) == 1) {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(bits));
  }
}

template <DType dtype>
PLAIT_INLINE void store_float(char* address, float value) {
  store_bits<dtype>(address, narrow<dtype>(value));
}

template <DType dtype>
PLAIT_INLINE float load_float(const char* address) {
  return widen<dtype>(load_bits<dtype>(address));
}

/// Two neighbouring elements, in one access if they are `aligned` to their joint size. If not,
/// they may be any `stride` apart.
template <DType dtype, bool aligned>
PLAIT_INLINE void load_pair(const char* address, float (&pair)[2], i64 stride = size_of(dtype)) {
  if constexpr (aligned && size_of(dtype) == 4) {
    asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "l"(address));
  } else if constexpr (aligned && size_of(dtype) == 2) {
    const u32 word = load_bits<DType::int32>(address);
    pair[0] = widen<dtype>(word, 0);
    pair[1] = widen<dtype>(word, 1);
  } else {
    pair[0] = load_float<dtype>(address);
    pair[1] = load_float<dtype>(address + stride);
  }
}

template <DType dtype, bool aligned>
PLAIT_INLINE void store_pair(char* address, const float (&pair)[2], i64 stride = size_of(dtype)) {
  if constexpr (aligned && size_of(dtype) == 4) {
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(pair[0]), "f"(pair[1]));
  } else if constexpr (aligned && size_of(dtype) == 2) {
    store_bits<DType::int32>(address, narrow<dtype>(pair[0], pair[1]));
  } else {
    store_float<dtype>(address, pair[0]);
    store_float<dtype>(address + stride, pair[1]);
  }
}

/// For moving pieces of one or two bytes.
template <int bytes>
inline constexpr DType integer_of = bytes == 2 ? DType::int16 : DType::int8;

/// The first `bytes` of a chunk, in accesses of `alignment` bytes; the rest is zero.
/// `streaming` keeps whole chunks out of L1.
template <int alignment, bool streaming = false>
PLAIT_INLINE Chunk load_chunk(const char* address, int bytes = 16) {
  Chunk chunk{};
#pragma unroll
  for (int offset = 0; offset < 16; offset += alignment) {
    if (offset >= bytes) continue;
    u32* word = chunk.word + offset / 4;
    if constexpr (alignment == 16 && streaming) {
      asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                   : "l"(address));
    } else if constexpr (alignment == 16) {
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                   : "l"(address));
    } else if constexpr (alignment == 8) {
      asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                   : "=r"(word[0]), "=r"(word[1])
                   : "l"(address + offset));
    } else if constexpr (alignment == 4) {
      *word = load_bits<DType::int32>(address + offset);
    } else {
      *word |= load_bits<integer_of<alignment>>(address + offset) << offset % 4 * 8;
    }
  }
  return chunk;
}

/// Stores the first `bytes` of a chunk, in accesses of `alignment` bytes.
template <int alignment, bool streaming = false>
PLAIT_INLINE void store_chunk(char* address, const Chunk& chunk, int bytes = 16) {
#pragma unroll
  for (int offset = 0; offset < 16; offset += alignment) {
    if (offset >= bytes) continue;
    const u32* word = chunk.word + offset / 4;
    if constexpr (alignment == 16 && streaming) {
      asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                   "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
    } else if constexpr (alignment == 16) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word[0]),
                   "r"(word[1]), "r"(word[2]), "r"(word[3]));
    } else if constexpr (alignment == 8) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address + offset), "r"(word[0]),
                   "r"(word[1]));
    } else if constexpr (alignment == 4) {
      store_bits<DType::int32>(address + offset, *word);
    } else {
      store_bits<integer_of<alignment>>(address + offset, *word >> offset % 4 * 8);
    }
  }
}

/// As a streaming `load_chunk`, for a warp that reads the rest of the line with a later load.
PLAIT_INLINE Chunk load_chunk_of_line(const char* address, int bytes) {
  Chunk chunk{};
  if (bytes <= 0) return chunk;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
               : "l"(address));
  return chunk;
}

/// The same, with a `cache_policy`.
PLAIT_INLINE Chunk load_chunk_of_line(const char* address, int bytes, u64 policy) {
  Chunk chunk{};
  if (bytes <= 0) return chunk;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
      : "l"(address), "l"(policy));
  return chunk;
}

/// The first `bytes` of a chunk whose elements lie `stride` apart; the rest is zero.
template <DType dtype>
PLAIT_INLINE Chunk gather_chunk(const char* address, i64 stride, int bytes) {
  Chunk chunk{};
#pragma unroll
  for (int offset = 0; offset < 16; offset += size_of(dtype), address += stride) {
    if (offset < bytes) chunk.word[offset / 4] |= load_bits<dtype>(address) << offset % 4 * 8;
  }
  return chunk;
}

template <DType dtype>
PLAIT_INLINE void scatter_chunk(char* address, i64 stride, const Chunk& chunk, int bytes) {
#pragma unroll
  for (int offset = 0; offset < 16; offset += size_of(dtype), address += stride) {
    if (offset < bytes) store_bits<dtype>(address, chunk.word[offset / 4] >> offset % 4 * 8);
  }
}

PLAIT_INLINE Chunk load_shared_chunk(u32 address) {
  Chunk chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
               : "r"(address)
               : "memory");
  return chunk;
}

PLAIT_INLINE void store_shared_chunk(u32 address, const Chunk& chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.word[0]),
               "r"(chunk.word[1]), "r"(chunk.word[2]), "r"(chunk.word[3])
               : "memory");
}

/// Up to a chunk of elements, in one access if they are `aligned` to their joint size.
template <DType dtype, int count>
PLAIT_INLINE Chunk load_elements(const char* address, bool aligned) {
  constexpr int bytes = count * size_of(dtype);
  return aligned ? load_chunk<bytes>(address, bytes) : load_chunk<size_of(dtype)>(address, bytes);
}

template <DType dtype, int count>
PLAIT_INLINE void store_elements(char* address, const Chunk& chunk, bool aligned) {
  constexpr int bytes = count * size_of(dtype);
  if (aligned) return store_chunk<bytes>(address, chunk, bytes);
  store_chunk<size_of(dtype)>(address, chunk, bytes);
}

}  // namespace plait
