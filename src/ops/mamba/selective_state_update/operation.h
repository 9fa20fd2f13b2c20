// selective_state_update, as runtime/operation.h drives it.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/mamba/step_params.h"
#include "plait/mamba.h"
#include "runtime/operation.h"

namespace plait::ssu {

enum class Algorithm { automatic, simple, vertical, horizontal };
inline constexpr std::array algorithm_names{"auto", "simple", "vertical", "horizontal"};

struct Problem : step::Problem<Config, Params> {
  Algorithm algorithm;
};

struct Op {
  using Args = SelectiveStateUpdateArgs;
  using Problem = ssu::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::ssu
