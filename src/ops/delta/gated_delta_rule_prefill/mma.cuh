// U = T * (V - exp(g) * K * S^T);  O = exp(g) * Q * S^T + M * U
// S = S * exp(g(last)) + (U^T * beta * exp(g(last) - g)) * K
//
// The chunked delta rule, 64 tokens at a time. A block owns one or two units of 64 rows of one
// head's S, for a sequence or a segment of it, and a warpgroup keeps each in its accumulators.
// chunked.cuh defines the terms and has the loop.
//
// This one uses mma.sync and cp.async, which every architecture from sm_80 has.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/chunked.cuh"

namespace plait::delta_prefill {

template <Config c>
PLAIT_INLINE void mma(const Params& p) {
  static_assert(!c.bulk);
  run_chunked<c, SynchronousMma<c.input>>(p);
}

}  // namespace plait::delta_prefill
