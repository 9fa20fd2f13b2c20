// gated_delta_rule_layer_step, as runtime/operation.h drives it.
#pragma once

#include "ops/common/layer/plan.h"
#include "ops/delta/gated_delta_rule_layer_step/params.h"
#include "ops/delta/step_plan.h"
#include "plait/delta_rule.h"
#include "runtime/operation.h"

namespace plait::delta_layer {

inline constexpr KernelTemplate fused{"ops/delta/gated_delta_rule_layer_step/fused.cuh",
                                      "delta_layer", "fused"};

struct Op : layer::Op<delta_step::Config, delta_step::Params, fused> {
  using Args = GatedDeltaRuleLayerStepArgs;

  static Problem check(const Args& args);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::delta_layer
