#include "ops/common/step/plan.h"

#include "ops/conv/causal_conv1d_update/operation.h"

namespace plait::conv_update {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  static constexpr KernelTemplate simple{"ops/conv/causal_conv1d_update/simple.cuh", "conv_update",
                                         "simple"};
  if (target.arch == 0) return cpu_launch("simple", tune);
  const Params& p = problem.params;
  Config c = problem.config;
  const bool dependent = plan_protocol(c, p, target);
  return {.algorithm = "simple",
          .kernel = {simple, c},
          .grid = grid_of(ceil_div(p.filter.channels, Config::threads()),
                          p.packing.sequences_to_visit()),
          .threads = Config::threads(),
          .dependent = dependent};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems;
  for (int tokens = 1; tokens <= step::max_tokens; tokens *= 2) {
    problems.emplace_back(problem).params.tokens = tokens;
  }
  return problems;
}

}  // namespace plait::conv_update
