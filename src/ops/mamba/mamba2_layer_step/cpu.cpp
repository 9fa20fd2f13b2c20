#include "ops/common/layer/cpu.h"

#include "ops/mamba/mamba2_layer_step/operation.h"
#include "ops/mamba/step_cpu.h"

namespace plait::mamba2_layer {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  layer::run_on_cpu(problem, ssu::CpuRule(problem.config, problem.params, plan), plan);
}

}  // namespace plait::mamba2_layer
