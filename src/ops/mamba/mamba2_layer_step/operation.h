// mamba2_layer_step, as runtime/operation.h drives it.
#pragma once

#include "ops/common/layer/plan.h"
#include "ops/mamba/mamba2_layer_step/params.h"
#include "ops/mamba/step_plan.h"
#include "plait/mamba.h"
#include "runtime/operation.h"

namespace plait::mamba2_layer {

inline constexpr KernelTemplate fused{"ops/mamba/mamba2_layer_step/fused.cuh", "mamba2_layer",
                                      "fused"};

struct Op : layer::Op<ssu::Config, ssu::Params, fused> {
  using Args = Mamba2LayerStepArgs;

  static Problem check(const Args& args);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::mamba2_layer
