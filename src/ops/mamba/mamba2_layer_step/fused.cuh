// x, B, C = conv(x, B, C);  s = s * exp(A * dt) + dt * x * B;  y = norm(s . C + D * x, z)
//
// The step's tiling (ops/common/step/walk.cuh), between a fused layer's ends
// (ops/common/layer/params.h).
#pragma once

#include "ops/common/layer/ends.cuh"
#include "ops/mamba/mamba2_layer_step/params.h"
#include "ops/mamba/step.cuh"

namespace plait::mamba2_layer {

template <Config c>
PLAIT_INLINE void fused(const Params& p) {
  step::run_directly<c, c.shared_bytes(), ssu::Rule<c>, layer::Ends<c, Params>>(p);
}

}  // namespace plait::mamba2_layer
