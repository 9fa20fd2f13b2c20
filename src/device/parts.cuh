// Numbers as the sum of one or two 16-bit parts, for products on tensor cores that need more digits
// than one part has.
#pragma once

#include "device/numbers.cuh"
#include "device/warp_mma.cuh"

namespace plait {

/// A pair of neighbouring elements.
template <DType dtype, int count>
struct Parts {
  u32 part[count];

  static PLAIT_INLINE Parts of(float first, float second) {
    Parts parts;
#pragma unroll
    for (u32& word : parts.part) {
      word = narrow<dtype>(first, second);
      first -= widen<dtype>(word, 0);
      second -= widen<dtype>(word, 1);
    }
    return parts;
  }
};

/// As for single words. The product of the two small parts is left out.
template <DType dtype, int count>
PLAIT_INLINE void multiply_add(float* top, float* bottom, const Parts<dtype, count> (&a)[4],
                               const Parts<dtype, count>& b0, const Parts<dtype, count>& b1) {
#pragma unroll
  for (int term = 2 * count - 2; term >= 0; --term) {
    const int i = term / 2;
    const u32 left[4] = {a[0].part[i], a[1].part[i], a[2].part[i], a[3].part[i]};
    multiply_add<dtype>(top, bottom, left, b0.part[term % 2], b1.part[term % 2]);
  }
}

/// `ldmatrix` for each part. `address(part)` is this lane's.
template <bool transpose, DType dtype, int count, class Address>
PLAIT_INLINE void ldmatrix(Parts<dtype, count> (&to)[4], Address address) {
#pragma unroll
  for (int part = 0; part < count; ++part) {
    u32 words[4];
    ldmatrix<transpose>(words, address(part));
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i].part[part] = words[i];
  }
}

}  // namespace plait
