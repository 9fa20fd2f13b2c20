// The recurrence over a chunk of 64 tokens is a triangular solve and five matrix products. With
// g(i) the sum of log alpha up to token i, D[i, j] = exp(g(i) - g(j)), and the state S as [V, K]:
//
//   N[i, j] = -(k[i] . k[j]) * D[i, j] * beta[j]   for j < i;   T = (I - N)^-1
//   M[i, j] =  (q[i] . k[j]) * D[i, j] * beta[j]   for j <= i
//   U^T     = (V^T - (S * K^T) * exp(g)) * T^T     each token's v - S * k
//   O^T     = (S * Q^T) * exp(g) + U^T * M^T
//   S       = S * exp(g(last)) + (U^T * beta * exp(g(last) - g)) * K
//
// The norms of q and k scale rows and columns of these, so q and k are used as they came.
//
// The state never leaves the chip. A block owns one or two units (64 rows of S each) of one head,
// for a sequence or a segment of it, and has specialised warps:
//
//   warpgroup 0   producers (ops/common/prefill/producer.cuh), the gate warp (gates.cuh), and in a
//                 cluster the thread that sends T and M to the other block (exchange.cuh)
//   1 or 2 more   solvers, which make T and M without S, and so run ahead (solve.cuh)
//   the others    scanners, a warpgroup for each unit, with S in its accumulators (scan.cuh)
//
// On Hopper the three roles' loops only just fit the 32 KiB cache of instructions.
//
// A long sequence is cut exactly. A segment takes S to S * P + Z, and there are four launches:
//
//   1. Summaries of all segments but the first and the last: Z, by starting from zero, and P, by
//      starting from the identity with v = 0.
//   2. Beside those, the first segment itself, whose start is known.
//   3. State passing from its end through the summaries, for every other start (state_passing.cuh).
//   4. The other segments, and the sequences that are not cut.
#pragma once

#include "ops/common/prefill/producer.cuh"
#include "ops/delta/gated_delta_rule_prefill/scan.cuh"
#include "ops/delta/gated_delta_rule_prefill/solve.cuh"

namespace plait::delta_prefill {

enum class Role { producer, solver, scanner };

/// Where the hardware allows, moves registers to the scanners.
template <Config c, class Mma, Role role>
PLAIT_INLINE void set_registers_for() {
  constexpr int at_launch = 65536 / c.threads() / 8 * 8;
  using Shares = int[3];
  constexpr Shares alone{96, 152, 256}, clustered{64, 216, 224}, two_solvers{40, 128, 216};
  constexpr Shares two_units{24, 136, 176}, two_summaries{40, 120, 176};
  constexpr auto index = static_cast<int>(role);
  constexpr int with_one_unit =
      (c.solvers == 2 ? two_solvers : (c.clustered ? clustered : alone))[index];
  constexpr int with_two = (c.summary ? two_summaries : two_units)[index];
  Mma::template set_max_registers<at_launch, (c.units == 2 ? with_two : with_one_unit)>();
}

template <Config c>
struct Memory {
  Solved<c> solved;
  RingMemory<c> ring;
  Triangle<1> triangles[c.solvers];
  ClusterExchange<c> exchange;
};

template <Config c, class Mma>
PLAIT_INLINE void run_chunked(const Params& p) {
  static_assert(sizeof(Memory<c>) <= c.shared_bytes() && c.units + c.solvers <= 3 &&
                c.solvers <= c.stages);
  auto& memory = shared_in_register<Memory<c>>();
  memory.ring.init();
  if constexpr (c.clustered) memory.exchange.init();
  Mma::fence_proxy_async();
  const Segment segment = open_segment<c>(p);
  __syncthreads();
  if constexpr (c.clustered) wait_for_cluster();

  const int warp = uniform_warp_id();
  const bool live = is_live<c>(p, segment);
  if (warp < 4) {
    set_registers_for<c, Mma, Role::producer>();
    if (live && warp < 2) prefill::Producer<c, Gates>(p, memory.ring).run(segment);
    if (live && warp == 2) run_gate_warp<c>(p, memory.ring, segment);
    if constexpr (c.clustered) {
      if (live && warp == 3 && lane_id() == 0)
        memory.exchange.run_sender(memory.ring, memory.solved, count_chunks<c>(p, segment));
    }
  } else if (const int index = warp / 4 - 1; index < c.solvers) {
    set_registers_for<c, Mma, Role::solver>();
    if (live)
      Solver<c, Mma>(p, memory.ring, memory.solved, memory.exchange, memory.triangles[index], index)
          .run(segment);
    if (!c.summary && index == 0 && !p.first_segments_only) prefill::zero_dead_rows<c>(p);
    outlast_summaries(p);
  } else {
    set_registers_for<c, Mma, Role::scanner>();
    if (live)
      Scanner<c, Mma>(p, memory.ring, memory.solved, memory.exchange, index - c.solvers)
          .run(segment);
  }
}

}  // namespace plait::delta_prefill
