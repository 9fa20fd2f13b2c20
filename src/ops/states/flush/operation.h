// flush, as runtime/operation.h drives it.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/states/flush/params.h"
#include "plait/states.h"
#include "runtime/operation.h"

namespace plait::flush_log {

struct Op {
  using Args = FlushArgs;
  using Problem = step::Problem<Config, Params>;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::flush_log
