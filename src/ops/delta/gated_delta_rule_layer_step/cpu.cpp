#include "ops/common/layer/cpu.h"

#include "ops/delta/gated_delta_rule_layer_step/operation.h"
#include "ops/delta/step_cpu.h"

namespace plait::delta_layer {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  layer::run_on_cpu(problem, delta_step::CpuRule(problem.config, problem.params, plan), plan);
}

}  // namespace plait::delta_layer
