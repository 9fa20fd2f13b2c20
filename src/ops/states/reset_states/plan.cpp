#include "ops/states/reset_states/operation.h"

namespace plait::reset {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& /*tune*/) {
  static constexpr KernelTemplate simple{"ops/states/reset_states/simple.cuh", "reset", "simple"};
  if (target.arch == 0) return {.algorithm = "simple"};

  const Params& p = problem.params;
  constexpr Config config{.warps = 8};
  // A lone new request must fill the GPU. But most requests may have a state, and their blocks only
  // cost time, so a large batch gets fewer blocks each.
  const i64 useful =
      ceil_div<i64>(greater(p.pools[0].units, p.pools[1].units), 4L * config.threads());
  const i64 most = greater(32 * target.sm_count / greater(p.requests, 1), 16);
  return {.algorithm = "simple",
          .kernel = {simple, config},
          .grid = grid_of(lesser(useful, most), p.requests),
          .threads = config.threads()};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  for (std::size_t i = 0; i < pool_names.size(); ++i) {
    const Pool& pool = problem.params.pools[i];
    if (target.arch != 0 && pool.units > 0 && pool.unit < 16) {
      notes.push_back(concat(pool_names[i], " is aligned to ", pool.unit,
                             " bytes only, so it is written in pieces of that size, not of 16"));
    }
  }
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};  // One kernel serves every call.
}

}  // namespace plait::reset
