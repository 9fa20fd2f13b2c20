// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x
//
// A warp owns one tile of rows, which it loads straight into registers (ops/common/step/walk.cuh).
#pragma once

#include "ops/mamba/step.cuh"

namespace plait::ssu {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  step::run_directly<c, c.shared_bytes(), Rule<c>, step::DirectEnds<c>>(p);
}

}  // namespace plait::ssu
