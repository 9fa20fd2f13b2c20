// Which channels a block of the tensor-core kernels owns.
#pragma once

#include "ops/common/prefill/segment.cuh"
#include "ops/common/prefill/tiles.h"

namespace plait::prefill {

/// 64 channels of one head, or the fewer that it has left. Past its end, that is none or less.
template <auto c>
struct Unit {
  int index, head, channel, channels;

  explicit PLAIT_INLINE Unit(int in_block)
      : index(static_cast<int>(grid_across()) * c.units + in_block),
        head(index / c.covered_units()),
        channel(index % c.covered_units() * tile_size),
        channels(c.head_dim == c.covered_units() * tile_size
                     ? tile_size
                     : lesser(tile_size, c.head_dim - channel)) {}

  PLAIT_INLINE int group() const { return head / c.heads_per_group; }
};

}  // namespace plait::prefill
