// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/delta/recurrence.h"
#include "ops/prefill/tiles.h"

namespace plait::delta_prefill {

using prefill::sequential_tile;
using prefill::tile;

/// The rows of a state that a block of the chain owns.
inline constexpr int chain_rows = 16;

/// A block's units are of one head.
struct Config : prefill::Config {
  delta::GateForm gates;
  int solvers;    ///< Warpgroups that take the chunks in turn.
  bool chaining;  ///< The second pass of a split.

  PLAIT_FIELDS(prefill::Config(*this), gates, solvers, chaining)

  constexpr int threads() const { return 128 * (chaining ? panels() : 1 + solvers + units); }
  /// A summary also carries the identity through the segment, as key_dim more rows that have no v.
  constexpr int covered_units() const { return head_units() + (summary ? panels() : 0); }
  static constexpr int gaters() { return 1; }
  /// T, and unless it is a summary, M.
  constexpr int matrices() const { return summary ? 1 : 2; }
  constexpr int stage_bytes() const {
    return (loaded_panels() + matrices()) * tile * tile * 2 + 1616;
  }
  constexpr int scratch_bytes() const { return solvers * 5120; }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (chaining) return 8 * chain_rows * (panels() * tile + 8);
    if (units > 0) return stages * stage_bytes() + scratch_bytes();
    return sequential_tile * (12 * round_up(dstate, 32) + 4 * sequential_tile + 16);
  }

  /// A unit in the workspace is fp32, row by row, and padded to whole panels.
  constexpr int summary_row_bytes() const { return panels() * tile * 4; }
};

struct Params : prefill::TiledParams {
  delta::Gates gates;
};

}  // namespace plait::delta_prefill
