// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/tensor_map.h"
#include "ops/mamba/recurrence.h"
#include "ops/prefill/params.h"

namespace plait::ssd {

/// On tensor cores, tokens go in chunks and a head's channels in units, both of this size.
inline constexpr int tile = prefill::chunk_tokens;

/// The sequential kernel's tokens per window, and channels per block.
inline constexpr int sequential_tile = 16;

struct Config {
  // From the call. An absent tensor has DType::none; `kept` is for final states and checkpoints.
  DType input, dt, A, D, z, dt_bias, initial, kept;
  int head_dim, dstate, heads_per_group;

  // From the plan. All are zero for the sequential kernel.
  int units;      ///< To a block. They are of one group, and share its B and C.
  int stages;     ///< Chunks in the block's ring.
  int alignment;  ///< Of the rows of x, B, C, z and out, in bytes.
  bool paired;    ///< Two neighbouring state elements can move as one access.
  bool bulk;      ///< Whole chunks move by tensor map.
  bool summary;   ///< The first pass of a split: states from zero, and no outputs.

  PLAIT_FIELDS(input, dt, A, D, z, dt_bias, initial, kept, head_dim, dstate, heads_per_group, units,
               stages, alignment, paired, bulk, summary)

  constexpr int threads() const { return 128 * (units == 0 || summary ? 1 + units : 2 + units); }
  static constexpr int blocks_per_sm() { return 1; }
  constexpr int head_units() const { return ceil_div(head_dim, tile); }
  constexpr int panels() const { return ceil_div(dstate, tile); }
  constexpr bool gated() const { return z != DType::none && !summary; }

  /// A stage has B and each unit's x; unless it is a summary, C, and each unit's mixing matrix and
  /// z.
  constexpr int stage_panels() const {
    return (summary ? 1 : 2) * (panels() + units) + (gated() ? units : 0);
  }
  constexpr int stage_bytes() const { return stage_panels() * tile * tile * 2 + units * 1312 + 48; }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (units > 0) return stages * stage_bytes();
    return sequential_tile * (8 * round_up(dstate, 16) + 20 * sequential_tile);
  }

  /// A unit's fp32 state in the workspace, and its log decay.
  constexpr i64 summary_bytes() const { return i64{panels()} * tile * tile * 4 + 128; }
};

using prefill::Pool;

struct Params : prefill::Params {
  mamba::StepRule step_size;
  View<3> x, B, C, z, out;
  View<2> dt, D;
  View<1> A, dt_bias;
  View<2> summaries;  ///< [station, unit]
  TensorMap x_map, B_map, C_map, z_map, out_map;
};

}  // namespace plait::ssd
