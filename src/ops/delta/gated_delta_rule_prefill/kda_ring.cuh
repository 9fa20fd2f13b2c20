// The ring of KDA's chunks in shared memory (kda.cuh). A chunk is loaded into a stage, rewritten in
// place, and in a cluster copied to the other block. There, a block prepares every other stage.
//
//   barrier   arrive                                           wait
//   loaded    the warp that loads, and TMA                     the preparer and its helper
//   helped    the helper                                       the preparer
//   full      the preparer, or its copy from the other block   scanners
//   empty     the scanners of both blocks                      the preparer and its helper
#pragma once

#include "device/bulk_copy.cuh"
#include "device/cluster.cuh"
#include "ops/delta/gated_delta_rule_prefill/segment_state.cuh"

namespace plait::delta_prefill {

/// No decay is under 2 to this power.
inline constexpr float least_log2_decay = -24;

/// Decays of up to eight tokens are 2^96 times too large, and their inverses that much too small.
/// Both then stay inside bf16's range.
inline constexpr float decay_shift = -4 * least_log2_decay, unshift = 0x1p-96F;

/// K+ and Q+ keep that factor if their dtype has room for it.
template <auto c>
inline constexpr bool stays_shifted = c.input == DType::bfloat16;

template <auto c>
PLAIT_INLINE int cluster_rank() {
  return static_cast<int>(grid_across() % c.cluster_blocks());
}

/// Some rows of a Panel.
template <int rows>
struct Strip {
  char bytes[rows][128];

  PLAIT_INLINE Panel panel() const { return {shared_address(bytes)}; }
};

/// What the scanners multiply by, each in the place of the input that it is made from.
template <auto c>
struct KdaOperands {
  /// A summary has no q.
  static constexpr int kinds = c.summary ? 1 : 2;

  /// K+ over Q+. Before that, k and q.
  Strip<kinds * kda_chunk> from_start[c.panels()];
  Strip<kda_chunk> to_end[c.panels()];  ///< K-. Before that, the gates.
  Strip<kda_chunk> v[c.units * c.cluster_blocks()];

  /// The lane's address for the 16 x 16 at `row_block` and channel `16 * step`.
  template <bool down_first, class Strips>
  static PLAIT_INLINE u32 block(const Strips& strips, u32 row_block, u32 step) {
    return detail::block_address<down_first>(strips[0].panel(), row_block, step % 4) +
           step / 4 * sizeof(strips[0]);
  }
};

template <auto c>
struct KdaControl {
  /// T's parts and M, as quarters of 8 x 8. Before that, a helper's sums.
  Chunk matrices[T_parts + 1][warp_size];
  /// Over the whole chunk. Of every 16 channels, a lane's two pairs are side by side.
  alignas(16) float decays[c.panels() * tile_size];
  /// What brings a token's column of S * K+^T, and of O^T, to scale. Also as a lane's two pairs.
  alignas(16) float scales[2][kda_chunk];
  static constexpr int scanned_bytes = sizeof(matrices) + sizeof(decays) + sizeof(scales);

  float diagonals[6][8];  ///< More of a helper's sums.
  Barrier loaded, helped, full, empty;
};

/// A place in the ring. `phase` counts the stage's earlier uses, as `Barrier::wait` does.
template <auto c>
struct KdaTurn {
  int stage = 0, phase = 0;

  /// By less than the whole ring.
  PLAIT_INLINE void advance(int chunks) {
    stage += chunks;
    if (stage < c.stages) return;
    stage -= c.stages;
    ++phase;
  }
};

template <auto c>
struct KdaRing {
  KdaOperands<c> operands[c.stages];
  KdaControl<c> controls[c.stages];

  PLAIT_INLINE void init() {
    if (thread_id() >= c.stages) return;
    KdaControl<c>& control = controls[thread_id()];
    control.loaded.init(warp_size + 1);  // One more says how many bytes TMA brings.
    control.helped.init(warp_size);
    control.full.init(prepares(thread_id()) ? warp_size : 1);
    control.empty.init((warpgroup_size + (c.clustered ? 4 : 0)) * c.units);
    if constexpr (c.clustered || c.bulk) fence_barrier_init();
  }

  PLAIT_INLINE void wait_until_free(KdaTurn<c> turn) {
    if (turn.phase > 0) controls[turn.stage].empty.wait(turn.phase - 1);
  }

  /// By the warp that has prepared the stage.
  PLAIT_INLINE void publish(int stage) {
    KdaControl<c>& control = controls[stage];
    control.full.arrive();
    if constexpr (c.clustered) {
      __syncwarp();
      if (lane_id() != 0) return;
      const KdaOperands<c>& own = operands[stage];
      const int other = 1 - cluster_rank<c>();
      const u32 full = address_in_block(&control.full, other);
      const auto send = [&](const void* from, int bytes) {
        send_in_bulk(address_in_block(from, other), from, bytes, full);
      };
      constexpr int v_bytes = sizeof(own.v) / 2;
      arrive_in_block(full, sizeof(own) - v_bytes + KdaControl<c>::scanned_bytes);
      send(&own, sizeof(own) - sizeof(own.v));
      send(&own.v[other * c.units], v_bytes);
      send(&control, KdaControl<c>::scanned_bytes);
    }
  }

  /// By each scanner.
  PLAIT_INLINE void release(int stage) {
    if (prepares(stage)) controls[stage].empty.arrive();
    if constexpr (c.clustered) {
      __syncwarp();
      if (elect_one() && !prepares(stage))
        arrive_in_block(address_in_block(&controls[stage].empty, stage & 1), 0);
    }
  }

  /// By the scanners, past their last chunk. The block's memory must outlast what the other block
  /// reads from it, and its arrivals.
  PLAIT_INLINE void drain(KdaTurn<c> end) {
    const int stage = thread_id();
    if (c.clustered && stage < c.stages && prepares(stage))
      wait_until_free({stage, end.phase + (stage < end.stage ? 1 : 0)});
  }

 private:
  static PLAIT_INLINE bool prepares(int stage) {
    return !c.clustered || (stage & 1) == cluster_rank<c>();
  }
};

}  // namespace plait::delta_prefill
