#include "ops/attention/select_runs/operation.h"

namespace plait::selection {

Launch Op::plan(const Problem& /*problem*/, const Target& target, const Tuning& tune) {
  if (target.arch != 0) fail<ValueError>("q is on a GPU; expected the CPU for select_runs");
  return cpu_launch("portable", tune);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  note_dependent_launch(problem.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};
}

}  // namespace plait::selection
