// q, k, v = conv(q, k, v);  S = S * alpha;  S += beta * (v - S . k) * k^T;  o = norm(S . q, z)
//
// The step's tiling (ops/common/step/walk.cuh), between a fused layer's ends
// (ops/common/layer/params.h).
#pragma once

#include "ops/common/layer/ends.cuh"
#include "ops/delta/gated_delta_rule_layer_step/params.h"
#include "ops/delta/step.cuh"

namespace plait::delta_layer {

template <Config c>
PLAIT_INLINE void fused(const Params& p) {
  step::run_directly<c, c.shared_bytes(), delta_step::Rule<c>, layer::Ends<c, Params>>(p);
}

}  // namespace plait::delta_layer
