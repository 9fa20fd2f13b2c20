// The chunked scan (chunked.cuh) on Hopper: asynchronous products, bulk copies by tensor map, and
// registers moved from the feeders to the scanners.
#pragma once

#include "device/wgmma.cuh"
#include "ops/mamba/ssd_prefill/chunked.cuh"

namespace plait::ssd {

template <Config c>
PLAIT_INLINE void wgmma(const Params& p) {
  if (c.bulk && thread_id() == 0) {
    prefetch_map(p.x_map);
    prefetch_map(p.B_map);
    if (!c.summary) prefetch_map(p.C_map);
    if (!c.summary) prefetch_map(p.out_map);
  }
  run_chunked<c, WarpgroupMma<c.input>>(p);
}

}  // namespace plait::ssd
