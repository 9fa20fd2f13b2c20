// base . p, for a tile's rows and eight right-hand sides p (deferred.cuh), on tensor cores.
//
// Team g of a warp gives right-hand side g, of which each lane has the part that meets its own
// chunks. A lane gets its rows' products with sides 2t and 2t + 1, where t is its place in the
// team.
#pragma once

#include "device/tf32.cuh"
#include "device/warp_mma.cuh"
#include "ops/common/step/tile.cuh"

namespace plait::step {

template <auto c, bool as_stored = c.multiplies_as_stored()>
class TileMatVec {
 public:
  PLAIT_INLINE void add(const StateTile<c>& tile, int k, const float (&rhs)[c.chunk()]) {
#pragma unroll
    for (int r = 0; r < c.rows; ++r) {
      float base[c.chunk()];
      widen<c.state>(tile.bits[r][k], base);
#pragma unroll
      for (int n = 0; n < c.chunk(); n += 2) {
        sums_[r][n / 2 % 2].add(Tf32Pair<fits_tf32(c.state)>(base[n], base[n + 1]),
                                Tf32Pair<c.vectors_fit_tf32()>(rhs[n], rhs[n + 1]));
      }
    }
  }

  PLAIT_INLINE float sum(const StateTile<c>& tile, int r, int i) const {
    const float sum = sums_[r][0][i] + sums_[r][1][i];
    return c.scaled ? sum * tile.scales[c.scaled ? r : 0] : sum;
  }

 private:
  Tf32Product sums_[c.rows][2];  // Two chains overlap their latencies.
};

/// A chunk goes in unchanged, so its even words fall in the top half of the left matrix and its odd
/// ones in the bottom. Each half has a product of its own, whose other half is of no use.
template <auto c>
class TileMatVec<c, true> {
 public:
  PLAIT_INLINE void add(const StateTile<c>& tile, int k, const float (&rhs)[c.chunk()]) {
    const Chunk with = narrow<c.input>(rhs);
#pragma unroll
    for (int i = 0; i < 2 * c.rows; ++i) {
      auto& [top, bottom] = sums_[i / 2][i % 2];
      multiply_add<c.input>(top, bottom, tile.bits[i / 2][k].word, with.word[i % 2],
                            with.word[i % 2 + 2]);
    }
  }

  PLAIT_INLINE float sum(const StateTile<c>& /*tile*/, int r, int i) const {
    return sums_[r][0][0][i] + sums_[r][1][1][i];
  }

 private:
  float sums_[c.rows][2][2][2] = {};
};

}  // namespace plait::step
