#include "ops/norm/gated_rms_norm/operation.h"

namespace plait::norm {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  static constexpr KernelTemplate simple{"ops/norm/gated_rms_norm/simple.cuh", "norm", "simple"};
  if (target.arch == 0) return cpu_launch("simple", tune);

  Config c = problem.config;
  c.lanes = c.lanes_for(tune("chunks", usual_chunks));
  return {.algorithm = "simple",
          .kernel = {simple, c},
          .grid = {ceil_div(problem.params.groups, c.threads() / c.lanes), 1, 1},
          .threads = c.threads(),
          .shared_bytes = c.lanes > 32 ? c.lanes / 32 * 4 : 0,
          .dependent = problem.params.dependent && target.arch >= 90};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && !problem.config.aligned) {
    notes.emplace_back(
        "some groups are not whole aligned 16-byte chunks, so all move by the element");
  }
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems{problem, problem};
  problems[0].config.aligned = false;
  problems[1].config.aligned = problem.config.size % problem.config.chunk() == 0;
  return problems;
}

}  // namespace plait::norm
