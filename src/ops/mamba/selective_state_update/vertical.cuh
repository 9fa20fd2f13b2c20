// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x
//
// Bulk copies stream tiles into shared memory ahead of the warp that owns them. The warp lies
// across a row, a chunk or two to a lane, and moves down the tile; shuffles sum each row. Lanes
// hold neighbouring chunks, so results go from registers straight to global memory.
#pragma once

#include "ops/mamba/selective_state_update/pipeline.cuh"

namespace plait::ssu {

template <Config c>
PLAIT_INLINE void vertical(const Params& p) {
  run_pipeline<c>(p, [](const StateTile<c>& tile, const Place& place, char* /*buffer*/,
                        const Lines& to) { tile.store(to, place); });
}

}  // namespace plait::ssu
