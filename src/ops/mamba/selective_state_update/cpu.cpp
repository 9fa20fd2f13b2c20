#include "ops/mamba/selective_state_update/operation.h"
#include "ops/mamba/step_cpu.h"

namespace plait::ssu {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  step::run_on_cpu(problem, CpuRule(problem.config, problem.params, plan), plan);
}

}  // namespace plait::ssu
