// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/prefill/tiles.h"
#include "ops/delta/recurrence.h"

namespace plait::delta_prefill {

using prefill::sequential_tile;
using prefill::tile;

/// The rows of a state that a block of the chain owns.
inline constexpr int chain_rows = 16;

/// With repeated keys, a row of T sums to almost nothing and its roundings all lean one way, so T
/// is kept as two 16-bit parts. They are a chunk's first matrices, and M follows.
inline constexpr int T_parts = 2, M_panel = 2;

/// A block's units are of one head.
struct Config : prefill::Config {
  delta::GateForm gates;
  int solvers;    ///< Warpgroups that take the chunks in turn.
  bool twinned;   ///< Two blocks do that instead, with one solver each.
  bool chaining;  ///< The chain of a split.

  PLAIT_FIELDS(prefill::Config(*this), gates, solvers, twinned, chaining)

  constexpr int threads() const { return 128 * (chaining ? panels() : 1 + solvers + units); }
  /// A solver takes one chunk in this many.
  constexpr int turns() const { return twinned ? 2 : solvers; }
  /// A summary also carries the identity through the segment, as key_dim more rows that have no v.
  constexpr int covered_units() const { return head_units() + (summary ? panels() : 0); }
  static constexpr int gaters() { return 1; }
  /// T and M are needed for only part of a chunk's time in the ring, so they have places apart.
  static constexpr int matrices() { return 0; }
  constexpr int solved_panels() const { return T_parts + (summary ? 0 : 1); }
  constexpr int solved_places() const { return lesser(stages, 2); }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (chaining) return 8 * chain_rows * (panels() * tile + 8);
    const int panel_count = stages * loaded_panels() + solved_places() * solved_panels();
    if (units > 0) return panel_count * tile * tile * 2 + stages * 1328 + solvers * 6656 + 16;
    return sequential_tile * (12 * round_up(dstate, 32) + 4 * sequential_tile + 16);
  }

  /// A unit in the workspace has four bytes to an element, and is padded to whole panels.
  constexpr int summary_row_bytes() const { return panels() * tile * 4; }
};

struct Params : prefill::TiledParams {
  delta::Gates gates;
};

}  // namespace plait::delta_prefill
