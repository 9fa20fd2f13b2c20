#include "ops/common/step/plan.h"

#include "ops/states/flush/operation.h"

namespace plait::flush_log {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  static constexpr KernelTemplate simple{"ops/states/flush/simple.cuh", "flush_log", "simple"};
  if (target.arch == 0) return cpu_launch("simple", tune);
  Config c = problem.config;
  c.tokens = 1;
  // One tiling serves every batch.
  tile_directly(c, log_tiling_hints(c, step::Footprint::moderate), tune);
  c.tiles = 1;
  step::fit_log(c);
  c.resident = 1;
  return {.algorithm = "simple",
          .kernel = {simple, c},
          .grid = grid_of(i64{c.group_blocks()} * problem.groups, problem.params.batch),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes(),
          .dependent = problem.params.dependent && target.arch >= 90};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  return notes_of(problem.config, problem.params, target);
}

std::vector<Op::Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return step::traffic_of(problem);
}

}  // namespace plait::flush_log
