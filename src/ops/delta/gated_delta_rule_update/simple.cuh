// S = S * alpha;  S += beta * (v - S . k) * k^T;  o = S . (scale * q)
//
// A warp owns one tile of rows, which it loads straight into registers (ops/common/step/walk.cuh).
#pragma once

#include "ops/delta/step.cuh"

namespace plait::delta_step {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  step::run_directly<c, c.shared_bytes(), Rule<c>, step::DirectEnds<c>>(p);
}

}  // namespace plait::delta_step
