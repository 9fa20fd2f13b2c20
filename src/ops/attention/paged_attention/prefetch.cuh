// Memory would be idle while the blocks find their shares. So meanwhile each block brings some of
// the sequences' first granules into L2, for whichever block turns out to need them.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/memory.cuh"
#include "ops/attention/paged_attention/params.h"

namespace plait::attention {

/// Each of the block's last half warps takes a granule.
template <Config c>
class L2Prefetcher {
 public:
  /// Requests what `prefetch` needs, and does not wait for it.
  explicit PLAIT_INLINE L2Prefetcher(const Params& p) {
    const int half_warp = static_cast<int>((c.threads() - 1 - threadIdx.x) / 16);
    if (!c.bulk || half_warp >= p.prefetching.granules) return;
    const int index = half_warp * p.partition.blocks + static_cast<int>(grid_across());
    const int granule_index = p.prefetching.head_tiles.quotient(index);
    const int sequence = p.prefetching.sequences.remainder(granule_index);
    head_ = p.prefetching.head_tiles.remainder(index) * c.heads;
    key_ = p.prefetching.sequences.quotient(granule_index) * granule;
    if (key_ >= p.batch.capacity) return;
    length_ = p.batch.lengths.read(sequence);
    entry_ = p.batch.page_table.read(sequence, p.cache.page_size.quotient(key_));
  }

  PLAIT_INLINE void prefetch(const Params& p) const {
    if constexpr (c.bulk) {
      if (lane_id() % 16 != 0 || key_ >= p.batch.lengths.value(pin_register(length_))) return;
      const int page = static_cast<int>(entry_.low);  // The map ignores one outside the pool.
#pragma unroll
      for (int line = 0; line < c.lines(); line += c.box_lines()) {
        const PageBoxCoords place{page, p.cache.page_size.remainder(key_), head_ / c.line_heads(),
                                  line};
        tma_prefetch_page(p.k_map, place);
        tma_prefetch_page(p.v_map, place);
      }
    }
  }

 private:
  Indices::Raw length_{}, entry_{};
  int head_ = 0, key_ = 0;
};

}  // namespace plait::attention
