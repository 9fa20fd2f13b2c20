// What host and device share for every recurrent prefill. The names are Mamba's, as in
// ops/common/step/params.h: for the delta rule, x is v, B is k and C is q.
#pragma once

#include "core/tensor_map.h"
#include "ops/common/prefill/params.h"

namespace plait::prefill {

/// On tensor cores, a warpgroup's tile is a chunk of this many tokens by a unit of as many of a
/// head's channels.
inline constexpr int tile_size = chunk_tokens;

/// A sequential kernel's tokens per chunk, and channels per block.
inline constexpr int sequential_tile = 16;

/// An operation's own Config adds `matrices()`, the panels that its warps make for each chunk;
/// `gate_warps()`, each of which makes a set of gates; and `covered_units()`, those that the grid
/// has for each head.
struct Config {
  // From the call. An absent tensor has DType::none; `kept` is for final states and checkpoints.
  DType input, z, initial, kept;
  int head_dim, dstate, heads_per_group;

  // From the plan. All are zero for a sequential kernel.
  int units;      ///< To a block. They are of one group, and share its B and C.
  int stages;     ///< Chunks in the block's ring.
  int alignment;  ///< Of the rows of x, B, C, z and out, in bytes.
  bool paired;    ///< Two state elements that are neighbours along dstate can move as one access.
  bool bulk;      ///< Whole chunks move by tensor map.
  bool summary;   ///< The first pass of a split: no initial states, and no outputs.

  PLAIT_FIELDS(input, z, initial, kept, head_dim, dstate, heads_per_group, units, stages, alignment,
               paired, bulk, summary)

  static constexpr int blocks_per_sm() { return 1; }
  constexpr int head_units() const { return ceil_div(head_dim, tile_size); }
  constexpr int panels() const { return ceil_div(dstate, tile_size); }
  constexpr bool gated() const { return z != DType::none && !summary; }
  /// A stage has B and each unit's x; unless it is a summary, C and each unit's z.
  constexpr int group_panels() const { return (summary ? 1 : 2) * panels(); }
  constexpr int loaded_panels() const { return group_panels() + (gated() ? 2 : 1) * units; }
};

struct TiledParams : Params {
  View<3> x, B, C, z, out;
  View<2> summaries;                              ///< [segment slot, unit]
  TensorMap x_map, B_map, C_map, z_map, out_map;  ///< KDA has no z, and maps its gates there.
};

}  // namespace plait::prefill
