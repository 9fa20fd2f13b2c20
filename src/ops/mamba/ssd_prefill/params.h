// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/prefill/tiles.h"
#include "ops/mamba/recurrence.h"

namespace plait::ssd {

using prefill::Pool;
using prefill::sequential_tile;
using prefill::tile_size;

struct Config : prefill::Config {
  DType dt, A, D, dt_bias;

  PLAIT_FIELDS(prefill::Config(*this), dt, A, D, dt_bias)

  constexpr int threads() const { return 128 * (units == 0 || summary ? 1 + units : 2 + units); }
  constexpr int covered_units() const { return head_units(); }
  constexpr int gate_warps() const { return units; }
  /// Each unit's mixing matrix.
  constexpr int matrices() const { return summary ? 0 : units; }
  constexpr int stage_bytes() const {
    return (loaded_panels() + matrices()) * tile_size * tile_size * 2 + units * 1312 + 48;
  }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (units > 0) return stages * stage_bytes();
    return sequential_tile * (8 * round_up(dstate, 32) + 20 * sequential_tile);
  }

  /// A unit's fp32 state in the workspace, and its log decay.
  constexpr i64 summary_bytes() const { return i64{panels()} * tile_size * tile_size * 4 + 128; }
};

struct Params : prefill::TiledParams {
  mamba::StepRule step_size;
  View<2> dt, D;
  View<1> A, dt_bias;
};

}  // namespace plait::ssd
