// The compile-time Config of a norm, alone or in a fused layer.
#pragma once

#include "ops/norm/rule.h"

namespace plait::norm {

inline constexpr int max_group_size = 16384;

inline constexpr int usual_chunks = 2;

struct Config {
  // From the call. An absent tensor has DType::none.
  DType input, weight;
  int size;  ///< Of a group.
  bool gated, sigmoid, norm_first;
  bool normed;   ///< If not, a fused layer only gates.
  bool aligned;  ///< Every group of every tensor is whole 16-byte chunks.

  // From the plan.
  int lanes;  ///< Threads that share a group: a power of 2 up to a warp, or whole warps.

  PLAIT_FIELDS(input, weight, size, gated, sigmoid, norm_first, normed, aligned, lanes)

  constexpr Rule rule() const { return {gated, sigmoid, norm_first}; }
  constexpr int threads() const { return lanes <= 32 ? 128 : lanes; }
  /// With one block of the largest teams to a multiprocessor, memory idles during its sums.
  constexpr int blocks_per_sm() const {
    const bool few_registers =
        aligned && chunks_per_lane() <= usual_chunks && size_of(weight) <= size_of(input);
    return few_registers && lanes == 512 ? 2 : 1;
  }
  constexpr int chunk() const { return input == DType::float32 ? 4 : 8; }
  constexpr int chunks_per_lane() const { return ceil_div(size, chunk() * lanes); }

  /// The lanes set the order of a group's sum. They follow its size alone, so that a token's bits
  /// do not depend on its batch.
  constexpr int lanes_for(int chunks) const {
    const int wanted = ceil_div(size, chunk() * chunks);
    return wanted <= 32 ? ceil_pow2(wanted) : lesser(round_up(wanted, 32), 512);
  }
};

}  // namespace plait::norm
