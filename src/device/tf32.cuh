// Products of 8 x 8 matrices on one warp's tensor cores, to 22 bits, on any architecture from
// sm_80.
//
// A number is the sum of two tf32 parts. The left matrix's two go in as the halves of one that has
// 16 rows. With g = lane / 4 and t = lane % 4, a lane gives elements [g][t] and [g][t + 4] of the
// left and of the transposed right, and gets [g][2t] and [g][2t + 1].
#pragma once

#include "core/base.h"

namespace plait {

/// A lane's two elements of an operand. They are `whole` if they have at most 11 bits.
template <bool whole>
struct Tf32Pair {
  u32 high[2], low[2];

  PLAIT_INLINE Tf32Pair(float first, float second) {
    const float both[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      high[i] = __float_as_uint(both[i]) & (whole ? ~0U : 0xffffe000U);
      low[i] = whole ? 0 : __float_as_uint(both[i] - __uint_as_float(high[i]));
    }
  }
};

constexpr bool fits_tf32(DType dtype) { return dtype != DType::float32 && dtype != DType::int16; }

class Tf32Product {
 public:
  template <bool whole_left, bool whole_right>
  PLAIT_INLINE void add(const Tf32Pair<whole_left>& left, const Tf32Pair<whole_right>& right) {
    if (!whole_right) add(left, right.low);
    add(left, right.high);
  }

  PLAIT_INLINE float operator[](int i) const { return high_[i] + low_[i]; }

 private:
  template <bool whole>
  PLAIT_INLINE void add(const Tf32Pair<whole>& left, const u32 (&right)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(high_[0]), "+f"(high_[1]), "+f"(low_[0]), "+f"(low_[1])
        : "r"(left.high[0]), "r"(left.low[0]), "r"(left.high[1]), "r"(left.low[1]), "r"(right[0]),
          "r"(right[1]));
  }

  float high_[2] = {}, low_[2] = {};
};

}  // namespace plait
