// select_runs, as runtime/operation.h drives it.
#pragma once

#include "core/checks.h"
#include "ops/attention/select_runs/params.h"
#include "plait/sparse.h"
#include "runtime/operation.h"

namespace plait::selection {

struct Problem {
  Params params;  ///< Without what comes from the plan.
  Device device;
  Config config;  ///< With the call's fields set, and the plan's still zero.
  int query_len;  ///< The most tokens that a sequence is expected to have.
  bool dependent;
  Workspace workspace;
};

/// The kernels score and then pick for a chunk of tokens at a time.
struct Schedule : Launch {
  Launch pick{};
  int tile_tokens = 0, chunk_tokens = 0;

  std::vector<Kernel> kernels() const { return {kernel, pick.kernel}; }
};

struct Op {
  using Args = SelectRunsArgs;
  using Problem = selection::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::selection
