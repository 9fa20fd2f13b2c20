// sparse_attention, as runtime/operation.h drives it.
#pragma once

#include "core/checks.h"
#include "ops/attention/algorithm.h"
#include "ops/attention/sparse_attention/params.h"
#include "plait/sparse.h"
#include "runtime/operation.h"

namespace plait::sparse {

using attention::Algorithm;

struct Problem {
  Params params;  ///< Without what comes from the plan.
  Device device;
  Config config;  ///< With the call's fields set, and the plan's still zero.
  int query_len;  ///< The most tokens that a sequence is expected to have.
  bool dependent;
  Workspace workspace;
  Algorithm algorithm;
};

struct Schedule : Launch {
  Launch merge{};
  Split split{};
  int tile_tokens = 0, blocks = 0, most_parts = 0, list_capacity = 0;

  std::vector<Kernel> kernels() const { return {kernel, merge.kernel}; }
};

struct Op {
  using Args = SparseAttentionArgs;
  using Problem = sparse::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::sparse
