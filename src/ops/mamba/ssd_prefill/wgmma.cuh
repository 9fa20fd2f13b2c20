// The chunked scan (chunked.cuh) on Hopper: asynchronous products, bulk copies by tensor map, and
// registers moved from the feeders to the scanners.
#pragma once

#include "device/wgmma.cuh"
#include "ops/mamba/ssd_prefill/chunked.cuh"

namespace plait::ssd {

template <Config c>
PLAIT_INLINE void wgmma(const Params& p) {
  prefill::prefetch_maps<c>(p);
  run_chunked<c, WarpgroupMma<c.input>>(p);
}

}  // namespace plait::ssd
