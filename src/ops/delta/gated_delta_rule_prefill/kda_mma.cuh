// U = T * (V - K+ * S^T);  O = Q+ * S^T + M * U;  S = S * exp(g[last]) + U^T * K-
//
// KDA, 16 tokens at a time. A block owns one or two units of 64 rows of one head's S, for a
// sequence or a segment of it. kda.cuh defines the terms and the warps' roles.
//
// This one uses mma.sync alone, which every architecture from sm_80 has.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/kda.cuh"

namespace plait::delta_prefill {

template <Config c>
PLAIT_INLINE void kda_mma(const Params& p) {
  run_kda<c, SynchronousMma<c.input>>(p);
}

}  // namespace plait::delta_prefill
