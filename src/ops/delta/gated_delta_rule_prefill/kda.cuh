// KDA's prefill, 16 tokens at a time. With g[i] the sums of a token's log decays since the chunk's
// start, one to each key channel, and the state S as [V, K]:
//
//   K+ = k * exp(g);   Q+ = q * exp(g);   K- = k * exp(g[last] - g)
//   N[i, j] = -(k[i] * exp(g[i] - g[j])) . k[j] * beta[j]   for j < i;   T = beta * (I - N)^-1
//   M[i, j] =  (q[i] * exp(g[i] - g[j])) . k[j]             for j <= i
//   U^T     = (V^T - S * K+^T) * T^T
//   O^T     = S * Q+^T + U^T * M^T
//   S       = S * exp(g[last]) + U^T * K-
//
// The norms of q and k scale rows and columns of these. No token's factors depend on a later one.
//
// A block owns one or two units (64 rows of S each) of one head, for a sequence or a segment of it.
// Its first warps are scanners, four to a unit, with S in their accumulators (kda_scan.cuh). The
// others are preparers, which take the chunks in turn and run ahead (kda_prepare.cuh). Two blocks
// of one head form a cluster where they can, and each prepares half the chunks for both.
// kda_ring.cuh has every barrier. Long sequences are cut as in chunked.cuh.
#pragma once

#include "ops/common/prefill/producer.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_prepare.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_scan.cuh"

namespace plait::delta_prefill {

template <auto c>
struct KdaMemory {
  KdaRing<c> ring;
  GateOffsets<c> offsets;
};

/// Where the hardware allows, moves registers to the scanners.
template <Config c, class Mma, bool scanner>
PLAIT_INLINE void set_kda_registers() {
  if constexpr (c.threads() == 512) {
    Mma::template set_max_registers<128, (scanner ? 144 : 112)>();
  } else if constexpr (c.threads() == 384 && c.units == 1) {
    Mma::template set_max_registers<168, (scanner ? 200 : 152)>();
  }
}

template <Config c, class Mma>
PLAIT_INLINE void run_kda(const Params& p) {
  static_assert(sizeof(KdaMemory<c>) <= c.shared_bytes() &&
                c.preparers * c.cluster_blocks() < c.stages && c.stages % c.cluster_blocks() == 0);
  auto& memory = shared_in_register<KdaMemory<c>>();
  memory.ring.init();
  if constexpr (c.clustered) arrive_in_cluster();
  const Segment segment = open_segment<c>(p);
  const bool live = is_live<c>(p, segment);
  __syncthreads();
  if constexpr (c.clustered) wait_for_cluster();

  const int warp = uniform_warp_id();
  if (const int index = warp - 4 * c.units; index >= 0) {
    set_kda_registers<c, Mma, false>();
    if (live) KdaPreparer<c, Mma>(p, memory.ring, memory.offsets).run(segment, index);
    outlast_summaries(p);
  } else {
    set_kda_registers<c, Mma, true>();
    // While the first chunk is prepared.
    if (!c.summary && warp < 4 && !p.first_segments_only) prefill::zero_dead_rows<c>(p);
    if (live) KdaScanner<c, Mma>(p, memory.ring, warp / 4).run(segment);
  }
}

}  // namespace plait::delta_prefill
