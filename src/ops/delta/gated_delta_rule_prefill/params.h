// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/prefill/tiles.h"
#include "ops/delta/recurrence.h"

namespace plait::delta_prefill {

using prefill::sequential_tile;
using prefill::tile_size;

/// The rows of a state that a block of state_passing.cuh owns.
inline constexpr int passing_rows = 16;

/// With repeated keys, a row of T sums to almost nothing and its roundings all err the same way, so
/// T is kept as two 16-bit parts. They are a chunk's first matrices, and M follows.
inline constexpr int T_parts = 2, M_panel = 2;

/// KDA's tokens go in chunks of this many.
inline constexpr int kda_chunk = 16;

/// A block's units are of one head.
struct Config : prefill::Config {
  delta::GateForm gates;
  int solvers;         ///< Warpgroups that take the chunks in turn.
  bool clustered;      ///< The two blocks of a cluster do that instead, or share KDA's preparers.
  bool passes_states;  ///< The kernel is state_passing.cuh.
  int preparers;       ///< KDA's warps that take the chunks in turn, in place of solvers.
  bool dense_decays;   ///< Its decays have 16 bits, in dense and aligned rows.

  PLAIT_FIELDS(prefill::Config(*this), gates, solvers, clustered, passes_states, preparers,
               dense_decays)

  constexpr int threads() const {
    if (preparers > 0) return 128 * units + 32 * preparers * (clustered ? 2 : 1);
    return 128 * (passes_states ? panels() : 1 + solvers + units);
  }
  /// KDA's products within a chunk need the range of bf16, and for fp16 its digits too.
  constexpr int pair_parts() const { return input == DType::float16 ? 2 : 1; }
  constexpr int cluster_blocks() const { return clustered ? 2 : 1; }
  /// A solver takes one chunk in this many.
  constexpr int turns() const { return clustered ? 2 : solvers; }
  /// A summary also carries the identity through the segment, as key_dim more rows that have no v.
  constexpr int covered_units() const { return head_units() + (summary ? panels() : 0); }
  static constexpr int gate_warps() { return 1; }
  /// T and M are needed for only part of a chunk's time in the ring, so their buffers are apart.
  static constexpr int matrices() { return 0; }
  constexpr int solved_panels() const { return T_parts + (summary ? 0 : 1); }
  constexpr int solved_buffers() const { return lesser(stages, 2); }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (passes_states) return 8 * passing_rows * (panels() * tile_size + 8);
    if (preparers > 0) {
      const int stage =
          2048 * ((summary ? 2 : 3) * panels() + units * cluster_blocks()) + 256 * panels() + 1888;
      return stages * stage + 256 * panels();
    }
    const int panel_count = stages * loaded_panels() + solved_buffers() * solved_panels();
    if (units > 0)
      return panel_count * tile_size * tile_size * 2 + stages * 1328 + solvers * 6656 + 16;
    return sequential_tile * (12 * round_up(dstate, 32) + 4 * sequential_tile + 16);
  }

  /// A unit in the workspace has four bytes to an element, and is padded to whole panels.
  constexpr int summary_row_bytes() const { return panels() * tile_size * 4; }
};

struct Params : prefill::TiledParams {
  delta::Gates gates;
};

}  // namespace plait::delta_prefill
