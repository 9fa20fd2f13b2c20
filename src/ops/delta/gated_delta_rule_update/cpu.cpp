#include "ops/delta/gated_delta_rule_update/operation.h"
#include "ops/delta/step_cpu.h"

namespace plait::delta_step {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  step::run_on_cpu(problem, CpuRule(problem.config, problem.params, plan), plan);
}

}  // namespace plait::delta_step
