// A few neighbouring elements in registers, as they are stored.
#pragma once

#include "device/memory.cuh"

namespace plait {

/// In memory they are aligned to the largest power of 2, up to 16, that divides their size. Those
/// of an absent tensor, and those never fetched, are zero.
template <DType dtype, int count>
struct Elements {
  static constexpr int size = size_of(dtype);
  static constexpr int bytes = count * size;
  static constexpr int alignment = bytes == 0 ? 16 : lesser(bytes & -bytes, 16);
  static constexpr int words = greater(ceil_div(bytes, 4), 1);

  u32 word[words] = {};

  static PLAIT_INLINE Elements of(const float (&values)[count]) {
    Elements made;
#pragma unroll
    for (int i = 0; i < words; ++i) {
      made.word[i] = size == 4 || count == 1
                         ? narrow<dtype>(values[i])
                         : narrow<dtype>(values[2 * i % count], values[(2 * i + 1) % count]);
    }
    return made;
  }

  PLAIT_INLINE float operator[](int i) const {
    return size == 0 ? 0 : widen<dtype>(word[i * size / 4], size == 2 ? i % 2 : 0);
  }

  /// Starts a load from global memory, for which `pin` waits.
  PLAIT_INLINE void fetch(const char* address) {
#pragma unroll
    for (int offset = 0; offset < bytes; offset += 16) {
      const Chunk chunk = load_chunk<alignment>(address + offset, bytes - offset);
#pragma unroll
      for (int i = offset / 4; i < lesser(offset / 4 + 4, words); ++i) word[i] = chunk.word[i % 4];
    }
  }

  /// The same, for elements that lie `stride` bytes apart.
  PLAIT_INLINE void gather(const char* address, i64 stride) {
#pragma unroll
    for (int i = 0; i < count; ++i, address += stride)
      word[i * size / 4] |= load_bits<dtype>(address) << i * size % 4 * 8;
  }

  PLAIT_INLINE void pin() {
#pragma unroll
    for (u32& each : word) each = size == 0 ? 0 : pin_register(each);
  }

  /// To global memory, up to 16 bytes.
  PLAIT_INLINE void store(char* address) const {
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < words; ++i) chunk.word[i] = word[i];
    store_chunk<alignment>(address, chunk, bytes);
  }

  /// From shared memory.
  static PLAIT_INLINE Elements read(const void* address) {
    Elements found;
    if constexpr (bytes == 2) {
      found.word[0] = *static_cast<const u16*>(address);
    } else if constexpr (bytes > 0) {
      const Stored stored = *static_cast<const Stored*>(address);
#pragma unroll
      for (int i = 0; i < words; ++i) found.word[i] = stored.word[i];
    }
    return found;
  }

  PLAIT_INLINE void write(void* address) const {
    if constexpr (bytes == 2) {
      *static_cast<u16*>(address) = static_cast<u16>(word[0]);
    } else {
      Stored stored;
#pragma unroll
      for (int i = 0; i < words; ++i) stored.word[i] = word[i];
      *static_cast<Stored*>(address) = stored;
    }
  }

 private:
  struct alignas(greater(alignment, 4)) Stored {
    u32 word[words];
  };
};

template <int count>
using Floats = Elements<DType::float32, count>;

/// Calls `visit(part, elements)` with each of the 16-bit parts that add up to `values`.
template <DType dtype, int parts, int count, class Visit>
PLAIT_INLINE void for_parts(const float (&values)[count], Visit visit) {
  float rest[count];
#pragma unroll
  for (int i = 0; i < count; ++i) rest[i] = values[i];
#pragma unroll
  for (int part = 0; part < parts; ++part) {
    const auto rounded = Elements<dtype, count>::of(rest);
    visit(part, rounded);
#pragma unroll
    for (int i = 0; i < count; ++i) rest[i] -= rounded[i];
  }
}

/// The sums of bf16 parts in shared memory, of which each lies at `address(part)`.
template <int parts, int count, class Address>
PLAIT_INLINE void read_parts(float (&values)[count], Address address) {
#pragma unroll
  for (int part = 0; part < parts; ++part) {
    const auto found = Elements<DType::bfloat16, count>::read(address(part));
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = part == 0 ? found[i] : values[i] + found[i];
  }
}

}  // namespace plait
