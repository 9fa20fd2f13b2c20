// The recurrence over a chunk of 64 tokens is four matrix products. With a(q) the sum of A * dt up
// to token q, and the state S as [channel, dstate]:
//
//   M[q, k] = (C[q] . B[k]) * exp(a(q) - a(k)) * dt[k]   for k <= q
//   Y^T     = (S * C^T) * exp(a) + X^T * M^T + D * X^T
//   S       = S * exp(a(last)) + (X^T * dt * exp(a(last) - a)) * B
//
// Bound by memory: the state never leaves the chip, so each input is read once. A block owns one or
// two units (64 channels of a head each) of one group, for a sequence or a segment of it, and has
// specialised warps:
//
//   warpgroup 0   producers (ops/common/prefill/producer.cuh) and gate warps (gates.cuh)
//   warpgroup 1   C * B^T once for the block, and from it each unit's M (scores.cuh)
//   the others    scanners, a warpgroup for each unit, with S in its accumulators (scan.cuh)
//
// Y is transposed so that S is a left operand, which tensor cores take from registers.
//
// A long sequence is cut exactly. A first launch summarises each segment: its state from zero, and
// its total decay. In the second, each segment folds the summaries before it into its start.
#pragma once

#include "ops/common/prefill/producer.cuh"
#include "ops/mamba/ssd_prefill/scan.cuh"
#include "ops/mamba/ssd_prefill/scores.cuh"

namespace plait::ssd {

enum class Role { producer, scores, scanner };

/// Where the hardware allows, moves registers from the producers to the scanners.
template <Config c, class Mma, Role role>
PLAIT_INLINE void set_registers_for() {
  constexpr int at_launch = 65536 / c.threads() / 8 * 8;
  constexpr int shares[2][3] = {{96, 152, 248}, {56, 104, 176}};
  if constexpr (!c.summary) {
    Mma::template set_max_registers<at_launch, shares[c.units - 1][static_cast<int>(role)]>();
  }
}

template <Config c, class Mma>
PLAIT_INLINE void run_chunked(const Params& p) {
  static_assert(sizeof(RingMemory<c>) <= c.shared_bytes() && c.units <= 2);
  auto& memory = shared_in_register<RingMemory<c>>();
  memory.init();
  Mma::fence_proxy_async();
  if (p.waits_first) wait_for_previous_kernel();
  if (c.summary || p.dependent) release_next_kernel();
  const Segment segment = prefill::segment_of<c.summary>(p, grid_item());
  __syncthreads();

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(whole_warp, warp_id(), 0);
  constexpr int first_scanner = c.summary ? 4 : 8;
  const bool live = segment.sequence.live;
  if (warp < 4) {
    set_registers_for<c, Mma, Role::producer>();
    if (live && warp < 2) prefill::Producer<c, Gates>(p, memory).run(segment);
    if (live && warp >= 2 && warp - 2 < c.units) run_gate_warp<c>(p, memory, segment, warp - 2);
  } else if (warp < first_scanner) {
    set_registers_for<c, Mma, Role::scores>();
    if constexpr (!c.summary) {
      if (live) run_scores<c, Mma>(p, memory, segment);
      prefill::zero_dead_rows<c>(p);
    }
  } else {
    set_registers_for<c, Mma, Role::scanner>();
    if (live) Scanner<c, Mma>(p, memory, (warp - first_scanner) / 4).run(segment);
  }
}

}  // namespace plait::ssd
