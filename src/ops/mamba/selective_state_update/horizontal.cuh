// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x
//
// Bulk copies stream tiles into shared memory ahead of the warp that owns them. Each thread walks
// along its own stretch of one row, so a row's sum costs a shuffle or two and the fewest
// instructions per element. Its accesses would be scattered in global memory, so results return
// through the tile's buffer and leave by bulk copy.
#pragma once

#include "ops/mamba/selective_state_update/pipeline.cuh"

namespace plait::ssu {

template <Config c>
PLAIT_INLINE void horizontal(const Params& p) {
  run_pipeline<c>(p,
                  [](const StateTile<c>& tile, const Place& place, char* buffer, const Lines& to) {
                    tile.store_shared(buffer, place);
                    fence_proxy_async();
                    __syncwarp();
                    if (lane_id() == 0) {
                      bulk_store(to.first, buffer, place.rows * c.row_bytes());
                      drain_bulk_stores();
                    }
                    __syncwarp();
                  });
}

}  // namespace plait::ssu
