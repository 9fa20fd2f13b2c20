#include <span>

#include "ops/states/copy_states/operation.h"
#include "ops/states/layout.h"

namespace plait::copy {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& /*tune*/) {
  static constexpr KernelTemplate simple{"ops/states/copy_states/simple.cuh", "copy", "simple"};
  const Params& p = problem.params;
  i64 units = 0;
  for (const Copy& copy : std::span(p.copies, p.count)) units = greater(units, copy.to.units);
  return states::launch_over_slots(simple, units, p.requests, p.dependent, target);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  for (const Copy& copy : std::span(problem.params.copies, problem.params.count)) {
    states::note_narrow_units(copy.conv ? "a step of a conv pool" : "a pool", copy.to, target,
                              notes);
  }
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};  // One kernel serves every call.
}

}  // namespace plait::copy
