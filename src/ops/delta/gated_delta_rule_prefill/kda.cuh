// KDA's prefill, 16 tokens at a time. With g[i] the sums of a token's log decays since the chunk's
// start, one to each key channel, and the state S as [V, K]:
//
//   K+ = k * exp(g);   Q+ = q * exp(g);   K- = k * exp(g[last] - g)
//   N[i, j] = -(k[i] * exp(g[i] - g[j])) . k[j] * beta[j]   for j < i;   T = beta * (I - N)^-1
//   M[i, j] =  (q[i] * exp(g[i] - g[j])) . k[j]             for j <= i
//   U^T     = (V^T - S * K+^T) * T^T
//   O       = Q+ * S^T + M * U
//   S       = S * exp(g[last]) + U^T * K-
//
// The norms of q and k scale rows and columns of these. No token's factors depend on a later one.
//
// A block owns one or two units (64 rows of S each) of one head, for a sequence or a segment of it.
// Its first warps are scanners, four to a unit, with S in their accumulators (kda_scan.cuh). The
// others are preparers, which take the chunks in turn and run ahead (kda_prepare.cuh). Long
// sequences are cut as in chunked.cuh.
#pragma once

#include "ops/common/prefill/producer.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_prepare.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_scan.cuh"

namespace plait::delta_prefill {

template <auto c>
struct KdaMemory {
  KdaStage<c> ring[c.stages];
  KdaScratch<c> scratch[c.preparers];
};

template <Config c>
PLAIT_INLINE void kda(const Params& p) {
  static_assert(sizeof(KdaMemory<c>) <= c.shared_bytes() && c.preparers < c.stages);
  auto& memory = shared_in_register<KdaMemory<c>>();
  if (thread_id() < c.stages) {
    memory.ring[thread_id()].full.init(warp_size);
    memory.ring[thread_id()].empty.init(warpgroup_size * c.units);
  }
  const Segment segment = open_segment<c>(p);
  const bool live = is_live<c>(p, segment);
  __syncthreads();

  const int warp = uniform_warp_id();
  if (const int index = warp - 4 * c.units; index >= 0) {
    if (live) KdaPreparer<c>(p, memory.ring, memory.scratch[index]).run(segment, index);
    return outlast_summaries(p);
  }
  if (live) KdaScanner<c>(p, memory.ring, warp / 4).run(segment);
  if (!c.summary && warp < 4 && !p.first_segments_only) prefill::zero_dead_rows<c>(p);
}

}  // namespace plait::delta_prefill
