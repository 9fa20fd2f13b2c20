#include "ops/delta/gated_delta_rule_update/operation.h"
#include "ops/delta/step_plan.h"

namespace plait::delta_step {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  static constexpr KernelTemplate simple{"ops/delta/gated_delta_rule_update/simple.cuh",
                                         "delta_step", "simple"};
  if (target.arch == 0) return cpu_launch("simple", tune);
  const Params& p = problem.params;
  Config c = problem.config;
  plan_protocol(c, p, target);
  const step::TilingHints hints = tiling_hints(c, footprint_of(c, problem.groups, p, target));
  tile_directly(c, hints, tune);
  return launch_of("simple", simple, c, problem.groups, p, target, hints, tune);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  return notes_of(problem.config, problem.params, target);
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return step::traffic_of(problem);
}

}  // namespace plait::delta_step
