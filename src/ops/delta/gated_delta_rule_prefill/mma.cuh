// The chunked delta rule (chunked.cuh) with mma.sync and per-thread asynchronous copies, which
// every architecture from sm_80 has.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/chunked.cuh"

namespace plait::delta_prefill {

template <Config c>
PLAIT_INLINE void mma(const Params& p) {
  static_assert(!c.bulk);
  run_chunked<c, SynchronousMma<c.input>>(p);
}

}  // namespace plait::delta_prefill
