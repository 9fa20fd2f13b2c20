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
// The state never leaves the chip. A block owns one or two units of one head, for a sequence or a
// segment of it, and has specialised warps:
//
//   warpgroup 0   copiers (ops/common/prefill/copier.cuh), the gater (gates.cuh) and a courier
//   (twin.cuh) 1 or 2 more   solvers, which do not need S and so run ahead (solve.cuh) the others
//   scanners, a warpgroup for each unit, with S in its accumulators (scan.cuh)
//
// On Hopper the three roles' loops only just fit the 32 KiB cache of instructions.
//
// A long sequence is cut exactly. A segment takes S to S * P + Z, and there are four launches:
//
//   1. Summaries of all segments but the first and the last: Z, by starting from zero, and P, by
//      starting from the identity with v = 0.
//   2. Beside those, the first segment itself, whose start is known.
//   3. The chain from its end through the summaries, which gives every other start (chain.cuh).
//   4. The other segments, and the sequences that are not cut.
#pragma once

#include "ops/common/prefill/copier.cuh"
#include "ops/delta/gated_delta_rule_prefill/scan.cuh"
#include "ops/delta/gated_delta_rule_prefill/solve.cuh"

namespace plait::delta_prefill {

enum class Role { feeder, solver, scanner };

/// Where the hardware allows, moves registers to the scanners.
template <Config c, class Mma, Role role>
PLAIT_INLINE void become() {
  constexpr int at_launch = 65536 / c.threads() / 8 * 8;
  using Shares = int[3];
  constexpr Shares alone{96, 152, 256}, twinned{64, 216, 224}, two_solvers{40, 128, 216};
  constexpr Shares two_units{24, 136, 176}, two_summaries{40, 120, 176};
  constexpr auto index = static_cast<int>(role);
  constexpr int with_one_unit =
      (c.solvers == 2 ? two_solvers : (c.twinned ? twinned : alone))[index];
  constexpr int with_two = (c.summary ? two_summaries : two_units)[index];
  Mma::template change_registers<at_launch, (c.units == 2 ? with_two : with_one_unit)>();
}

template <Config c>
struct Memory {
  Solved<c> solved;
  RingMemory<c> ring;
  Triangle<1> triangles[c.solvers];
  Twin<c> twin;
};

template <Config c, class Mma>
PLAIT_INLINE void run_chunked(const Params& p) {
  static_assert(sizeof(Memory<c>) <= c.shared_bytes() && c.units + c.solvers <= 3 &&
                c.solvers <= c.stages);
  auto& memory = shared_in_register<Memory<c>>();
  memory.ring.init();
  if constexpr (c.twinned) memory.twin.init();
  Mma::share_writes();
  if (c.summary || p.leading) release_next_kernel();
  const Segment segment = prefill::segment_of(
      p, p.leading ? prefill::leading_station(p, grid_item()) : prefill::item_of(p));
  __syncthreads();
  if constexpr (c.twinned) wait_for_cluster();

  const int warp = uniform_warp_id();
  const bool live = segment.sequence.live &&
                    (c.summary ? segment.ordinal > 0 && segment.ordinal + 1 < segment.count
                               : p.leading == (segment.ordinal == 0));
  if (warp < 4) {
    become<c, Mma, Role::feeder>();
    if (live && warp < 2) prefill::Copier<c, Gates>(p, memory.ring).run(segment);
    if (live && warp == 2) run_gater<c>(p, memory.ring, segment);
    if constexpr (c.twinned) {
      if (live && warp == 3 && lane_id() == 0)
        memory.twin.run_courier(memory.ring, memory.solved, count_chunks<c>(p, segment));
    }
  } else if (const int index = warp / 4 - 1; index < c.solvers) {
    become<c, Mma, Role::solver>();
    if (live)
      Solver<c, Mma>(p, memory.ring, memory.solved, memory.twin, memory.triangles[index], index)
          .run(segment);
    if (!c.summary && index == 0 && !p.leading) prefill::zero_dead_rows<c>(p);
    // The chain waits for this launch alone, which must therefore outlast the summaries.
    if (p.leading && grid_across() == 0 && grid_item() == 0) wait_for_previous_kernel();
  } else {
    become<c, Mma, Role::scanner>();
    if (live)
      Scanner<c, Mma>(p, memory.ring, memory.solved, memory.twin, index - c.solvers).run(segment);
  }
}

}  // namespace plait::delta_prefill
