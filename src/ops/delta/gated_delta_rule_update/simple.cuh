// S = S * alpha;  u = beta * (v - S . k);  S += u * k^T;  o = S . (scale * q)
//
// A warp owns one tile, a few rows of one head, which it loads straight into registers; a team of
// lanes shares a row. A block owns consecutive tiles of one key head of one sequence. The loop is
// ops/common/step/walk.cuh, or with a log deferred.cuh.
#pragma once

#include "ops/delta/step.cuh"

namespace plait::delta_step {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  step::run_directly<c, c.shared_bytes(), Rule<c>, step::DirectIo<c>>(p);
}

}  // namespace plait::delta_step
