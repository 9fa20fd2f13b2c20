// A block's shared memory: a ring of slices, and what the consumers exchange.
#pragma once

#include "device/barrier.cuh"
#include "device/numbers.cuh"
#include "ops/attention/paged_attention/partial.h"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

template <int stages>
struct RingBarriers {
  Barrier full[greater(stages, 1)], empty[greater(stages, 1)];
};

template <Config c>
struct Shared {
  /// A stage has K, then V. The ring of widened slices follows, with two of these to a stage.
  char stages[c.stages + 2 * c.wide_stages()][c.stage_bytes()];
  union {
    u32 queries[c.block_rows() / 8][c.key_dim() / 8][warp_size];
    /// Once those are done with, each warp's outputs.
    float warp_outputs[c.warps][c.exchange_rows()][c.warp_output_stride()];
  };
  SoftmaxStats stats[c.warps][c.rows];
  /// In the order of a team's warps.
  struct alignas(16) Row {
    /// Where its results go: to out and lse, or to the workspace. Null if nowhere.
    char *values, *stats;
    float sink, output_scale, logit_scale;
    u32 mask;
  } rows[c.block_rows()];
  RingBarriers<c.stages> stored;
  RingBarriers<c.wide_stages()> widened;
  RingBarriers<(c.separate_kv() ? c.stages : 0)> values;  ///< `stored` is then for the keys alone.
  Barrier announced;
  CostTotals totals[c.all_warps()];
  Start start;
};

/// The stage of the block's n-th slice, and the phase of that stage's barriers.
template <int stages>
struct PipelineState {
  u32 stage;
  int phase;

  explicit PLAIT_INLINE PipelineState(u32 n)
      : stage(n % stages), phase(static_cast<int>(n / stages)) {}

  PLAIT_INLINE void advance(int slices) {
    stage += slices;
    if (stage >= stages) {
      stage -= stages;
      ++phase;
    }
  }
};

/// The offset in a slice of a key's 16-byte `chunk`. The swizzle is TMA's, and spreads
/// any eight keys' same chunk over all banks.
template <Config c>
PLAIT_INLINE u32 slice_offset(u32 key, u32 head, u32 chunk) {
  constexpr u32 joined = c.line_heads();
  constexpr u32 per_line = c.line_bytes() * joined / 16;
  const u32 swizzle = key * per_line / 8 % per_line;
  chunk += head % joined * (per_line / joined);
  return key / granule * c.granule_stride() +
         head / joined * (c.granule_bytes() * joined / c.heads) +
         chunk / per_line * c.line_stride() +
         (key % granule * per_line + (chunk % per_line ^ swizzle)) * 16;
}

}  // namespace plait::attention
