#include "ops/attention/append_kv/operation.h"

namespace plait::append {

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& /*tune*/) {
  static constexpr KernelTemplate simple{"ops/attention/append_kv/simple.cuh", "append", "simple"};
  if (target.arch == 0) return {.algorithm = "simple"};
  const Params& p = problem.params;
  const i64 threads = p.rows * p.cache.heads * p.head_dim / 8;
  const i64 blocks = ceil_div<i64>(threads, Config::threads());
  return {.algorithm = "simple",
          .kernel = {simple, problem.config},
          .grid = grid_of(lesser<i64>(blocks, 1024), ceil_div<i64>(blocks, 1024)),
          .threads = Config::threads(),
          .dependent = p.dependent && target.arch >= 90};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && !problem.params.aligned) {
    notes.emplace_back("some rows are not aligned to eight elements, so all move one at a time");
  }
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return {problem};  // One kernel serves every call.
}

}  // namespace plait::append
