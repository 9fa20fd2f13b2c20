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

struct Op {
  using Args = SelectRunsArgs;
  using Problem = selection::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::selection
