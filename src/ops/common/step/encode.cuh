// From fp32 to a tile as it is stored (core/rounding.h).
#pragma once

#include "device/reduce.cuh"
#include "ops/common/step/tile.cuh"

namespace plait::step {

template <auto c>
PLAIT_INLINE u64 seed_of(const Params& p) {
  return c.philox_rounds > 0 ? *reinterpret_cast<const u64*>(p.seed) : 0;
}

/// Sets the lane's row `r` of a tile. The whole warp must call it.
template <auto c>
PLAIT_INLINE void encode_row(const float (&row)[c.chunks_per_lane()][c.chunk()], const Place& place,
                             int r, u64 seed, StateTile<c>& tile) {
  float inverse = 1;
  if constexpr (c.scaled) {
    u32 largest = 0;  // As bits, a NaN is above every number.
#pragma unroll
    for (int i = 0; i < c.chunks_per_lane() * c.chunk(); ++i)
      largest = greater(largest, bits_of(fabsf(row[i / c.chunk()][i % c.chunk()])));
    const float own = float_of(lesser(largest, bits_of(infinity())));
    const RowScale found = RowScale::of(c.state, team_max<c.lanes, StateTile<c>::apart>(own));
    tile.scales[r] = found.scale;
    inverse = found.inverse;
  }
  const u32 first = (place.head * c.head_dim + place.channel + StateTile<c>::row(r)) * c.dstate;
#pragma unroll
  for (int k = 0; k < c.chunks_per_lane(); ++k) {
    float values[c.chunk()];
#pragma unroll
    for (int i = 0; i < c.chunk(); ++i)
      values[i] = c.scaled ? __fmul_rn(row[k][i], inverse) : row[k][i];
#pragma unroll
    for (int i = 0; c.philox_rounds > 0 && i < c.chunk(); i += 8) {
      round_eight_at_random(c.state, values + i, first + StateTile<c>::chunk(k) * c.chunk() + i,
                            seed, c.philox_rounds);
    }
    tile.bits[r][k] = narrow<c.state>(values);
  }
}

}  // namespace plait::step
