// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/divisor.h"
#include "core/view.h"
#include "ops/norm/rule.h"

namespace plait::norm {

inline constexpr int max_group_size = 16384;

struct Config {
  // From the call. An absent tensor has DType::none.
  DType input, weight;
  int size;  ///< Of a group.
  bool gated, sigmoid, norm_first;
  bool aligned;  ///< Every group of every tensor is whole 16-byte chunks.

  // From the plan.
  int lanes;  ///< Threads that share a group: a power of 2 up to a warp, or whole warps.

  PLAIT_FIELDS(input, weight, size, gated, sigmoid, norm_first, aligned, lanes)

  constexpr Rule rule() const { return {gated, sigmoid, norm_first}; }
  constexpr int threads() const { return lanes <= 32 ? 128 : lanes; }
  static constexpr int blocks_per_sm() { return 1; }
  constexpr int chunk() const { return input == DType::float32 ? 4 : 8; }
  constexpr int chunks_per_lane() const { return ceil_div(size, chunk() * lanes); }
};

struct Params {
  View<3> x, z, out;  ///< [outer, inner, channel]
  View<1> weight;
  int groups;  ///< In all.
  Divisor groups_per_row, inner;
  float eps;
  bool dependent;
};

struct Group {
  int outer, inner, first_channel;
};

PLAIT_INLINE Group group_at(const Config& c, const Params& p, int index) {
  const int row = p.groups_per_row.quotient(index);
  return {p.inner.quotient(row), p.inner.remainder(row),
          p.groups_per_row.remainder(index) * c.size};
}

}  // namespace plait::norm
