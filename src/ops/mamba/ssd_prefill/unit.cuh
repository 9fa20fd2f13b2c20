// Which channels a block of the tensor-core kernels owns.
#pragma once

#include "ops/mamba/ssd_prefill/params.h"
#include "ops/prefill/segment.cuh"

namespace plait::ssd {

using prefill::Segment;

/// 64 channels of one head, or the fewer that it has left.
template <Config c>
struct Unit {
  int index, head, channel, channels;

  explicit PLAIT_INLINE Unit(int in_block)
      : index(static_cast<int>(grid_across()) * c.units + in_block),
        head(index / c.head_units()),
        channel(index % c.head_units() * tile),
        channels(c.head_dim % tile == 0 ? tile : lesser(tile, c.head_dim - channel)) {}

  PLAIT_INLINE int group() const { return head / c.heads_per_group; }
};

}  // namespace plait::ssd
