// U = T * (V - exp(g) * K * S^T);  O = exp(g) * Q * S^T + M * U
// S = S * exp(g(last)) + (U^T * beta * exp(g(last) - g)) * K
//
// The chunked delta rule, 64 tokens at a time. A block owns one or two units of 64 rows of one
// head's S, for a sequence or a segment of it, and a warpgroup keeps each in its accumulators.
// chunked.cuh defines the terms and has the loop.
//
// This one uses Hopper's wgmma, TMA and setmaxnreg.
#pragma once

#include "device/wgmma.cuh"
#include "ops/delta/gated_delta_rule_prefill/chunked.cuh"

namespace plait::delta_prefill {

template <Config c>
PLAIT_INLINE void wgmma(const Params& p) {
  prefill::prefetch_maps<c>(p);
  run_chunked<c, WarpgroupMma<c.input>>(p);
}

}  // namespace plait::delta_prefill
