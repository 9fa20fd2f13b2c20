// reset_states, as runtime/operation.h drives it.
#pragma once

#include "ops/states/reset_states/params.h"
#include "plait/states.h"
#include "runtime/operation.h"

namespace plait::reset {

inline constexpr std::array pool_names{"ssm_states", "conv_states", "state_scale", "log"};

struct Problem {
  Device device;
  Params params;
};

struct Op {
  using Args = ResetStatesArgs;
  using Problem = reset::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::reset
