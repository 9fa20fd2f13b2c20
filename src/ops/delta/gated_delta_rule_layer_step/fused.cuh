// q, k, v = conv(q, k, v);  S = S * alpha;  S += beta * (v - S . k) * k^T;  o = norm(S . q, z)
//
// A warp owns a tile of one head's rows, and a block consecutive tiles of one key head of one
// sequence, as in the step alone (ops/common/step/walk.cuh, or with a log deferred.cuh). Each block
// convolves the inputs that it needs. The first block of a cluster normalises the outputs, or else
// a second launch does (ops/common/layer/params.h).
#pragma once

#include "ops/common/layer/io.cuh"
#include "ops/delta/gated_delta_rule_layer_step/params.h"
#include "ops/delta/step.cuh"

namespace plait::delta_layer {

template <Config c>
PLAIT_INLINE void fused(const Params& p) {
  step::run_directly<c, c.shared_bytes(), delta_step::Rule<c>, layer::FusedIo<c, Params>>(p);
}

}  // namespace plait::delta_layer
