#include "ops/attention/sparse_attention/operation.h"

namespace plait::sparse {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  if (target.arch != 0) fail<ValueError>("q is on a GPU; expected the CPU for sparse_attention");
  if (problem.algorithm != Algorithm::automatic) {
    refuse_algorithm(algorithm_names[static_cast<int>(problem.algorithm)], target, "it needs a GPU",
                     {});
  }
  return cpu_launch("sliced", tune);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  note_dependent_launch(problem.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};
}

}  // namespace plait::sparse
