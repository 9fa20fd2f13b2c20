// x, B, C = conv(x, B, C);  s = s * exp(A * dt) + dt * x * B;  y = norm(s . C + D * x, z)
//
// A warp owns a tile of one head's rows, and a block consecutive tiles of one group of one
// sequence, as in the step alone (ops/common/step/walk.cuh, or with a log deferred.cuh). Each block
// convolves the inputs that it needs. The first block of a cluster normalises the outputs, or else
// a second launch does (ops/common/layer/params.h).
#pragma once

#include "ops/common/layer/io.cuh"
#include "ops/mamba/mamba2_layer_step/params.h"
#include "ops/mamba/step.cuh"

namespace plait::mamba2_layer {

template <Config c>
PLAIT_INLINE void fused(const Params& p) {
  step::run_directly<c, c.shared_bytes(), ssu::Rule<c>, layer::FusedIo<c, Params>>(p);
}

}  // namespace plait::mamba2_layer
