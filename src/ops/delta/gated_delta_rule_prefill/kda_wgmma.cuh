// U = T * (V - K+ * S^T);  O = Q+ * S^T + M * U;  S = S * exp(g[last]) + U^T * K-
//
// KDA, 16 tokens at a time. A block owns one or two units of 64 rows of one head's S, for a
// sequence or a segment of it. kda.cuh defines the terms and the warps' roles.
//
// This one has Hopper's wgmma for the products with S.
#pragma once

#include "device/wgmma.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda.cuh"

namespace plait::delta_prefill {

template <Config c>
PLAIT_INLINE void kda_wgmma(const Params& p) {
  prefill::prefetch_maps<c>(p);
  if (c.bulk && c.dense_decays && thread_id() == 0) prefetch_map(p.z_map);
  run_kda<c, WarpgroupMma<c.input>>(p);
}

}  // namespace plait::delta_prefill
