// Y = (C * S^T) * exp(a) + M * X;  S = S * exp(a(last)) + (X^T * dt * exp(a(last) - a)) * B
//
// The chunked scan, 64 tokens at a time. A block owns one or two units of 64 channels of one
// sequence, or of a segment of it, and a warpgroup keeps each unit's S in its accumulators.
// chunked.cuh defines the terms and has the loop.
//
// This one uses Hopper's wgmma, TMA and setmaxnreg.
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
