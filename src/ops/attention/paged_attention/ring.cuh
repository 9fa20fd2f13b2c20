// A block's shared memory: a ring of slices, and what the attending warps exchange.
#pragma once

#include "device/barrier.cuh"
#include "device/numbers.cuh"
#include "ops/attention/paged_attention/partial.h"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

template <Config c>
struct Shared {
  /// K's granules, then V's.
  char stages[c.stages][c.stage_bytes()];
  union {
    struct {
      u32 queries[c.block_rows() / 8][c.key_dim() / 8][warp_size];
      /// Each warpgroup's slice of an 8-bit cache, in fp16.
      char widened[greater(c.widened_bytes(), 16)];
    } inputs;
    /// Once those are done with, each warp's outputs.
    float desks[c.warps][c.exchange_rows()][c.desk_width()];
  };
  Weight weights[c.warps][c.rows];
  /// In the order of a team's warps.
  struct alignas(16) Row {
    /// Where its results go: to out and lse, or to the workspace. Null if nowhere.
    char *values, *weight;
    float sink, output_scale, logit_scale;
    u32 mask;
  } rows[c.block_rows()];
  Barrier filled[c.stages], emptied[c.stages];
  i64 warp_costs[c.warps + c.feeders];
  Start start;
};

/// The place of the block's n-th slice.
template <Config c>
struct Turn {
  u32 stage;
  int round;

  explicit PLAIT_INLINE Turn(u32 n) : stage(n % c.stages), round(static_cast<int>(n / c.stages)) {}

  PLAIT_INLINE void advance(int slices) {
    stage += slices;
    if (stage >= c.stages) {
      stage -= c.stages;
      ++round;
    }
  }
};

/// The offset in a slice of a key's 16-byte `chunk`, in the first head. The swizzle is the copy
/// engine's, and spreads any eight keys' same chunk over all banks.
template <Config c>
PLAIT_INLINE u32 slice_offset(u32 key, u32 chunk) {
  constexpr u32 per_line = c.line_bytes() / 16;
  const u32 twist = key * per_line / 8 % per_line;
  return key / granule * c.granule_stride() + chunk / per_line * c.line_stride() +
         key % granule * c.line_bytes() + (chunk % per_line ^ twist) * 16;
}

template <Config c>
inline constexpr u32 head_bytes = c.granule_bytes() / c.heads;

}  // namespace plait::attention
