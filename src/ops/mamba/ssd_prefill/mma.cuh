// Y = (C * S^T) * exp(a) + M * X;  S = S * exp(a(last)) + (X^T * dt * exp(a(last) - a)) * B
//
// The chunked scan, 64 tokens at a time. A block owns one or two units of 64 channels of one
// sequence, or of a segment of it, and a warpgroup keeps each unit's S in its accumulators.
// chunked.cuh defines the terms and has the loop.
//
// This one uses mma.sync and cp.async, which every architecture from sm_80 has.
#pragma once

#include "ops/mamba/ssd_prefill/chunked.cuh"

namespace plait::ssd {

template <Config c>
PLAIT_INLINE void mma(const Params& p) {
  static_assert(!c.bulk);
  run_chunked<c, SynchronousMma<c.input>>(p);
}

}  // namespace plait::ssd
