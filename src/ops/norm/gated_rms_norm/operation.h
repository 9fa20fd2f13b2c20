// gated_rms_norm, as runtime/operation.h drives it.
#pragma once

#include "ops/norm/gated_rms_norm/params.h"
#include "plait/norm.h"
#include "runtime/operation.h"

namespace plait::norm {

struct Problem {
  Device device;
  Config config;
  Params params;
};

struct Op {
  using Args = GatedRmsNormArgs;
  using Problem = norm::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::norm
