// causal_conv1d_update, as runtime/operation.h drives it.
#pragma once

#include "ops/conv/causal_conv1d_update/params.h"
#include "plait/conv.h"
#include "runtime/operation.h"

namespace plait::conv_update {

struct Problem {
  Device device;
  Config config;
  Params params;
};

struct Op {
  using Args = CausalConv1dUpdateArgs;
  using Problem = conv_update::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::conv_update
