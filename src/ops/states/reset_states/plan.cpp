#include "ops/states/layout.h"
#include "ops/states/reset_states/operation.h"

namespace plait::reset {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& /*tune*/) {
  static constexpr KernelTemplate simple{"ops/states/reset_states/simple.cuh", "reset", "simple"};
  const Params& p = problem.params;
  i64 units = 0;
  for (const Pool& pool : p.pools) units = greater(units, pool.units);
  return states::launch_over_slots(simple, units, p.requests, p.dependent, target);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  for (std::size_t i = 0; i < pool_names.size(); ++i) {
    states::note_narrow_units(pool_names[i], problem.params.pools[i], target, notes);
  }
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};  // One kernel serves every call.
}

}  // namespace plait::reset
