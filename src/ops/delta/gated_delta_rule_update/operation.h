// gated_delta_rule_update, as runtime/operation.h drives it.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/delta/step_params.h"
#include "plait/delta_rule.h"
#include "runtime/operation.h"

namespace plait::delta_step {

using Problem = step::Problem<Config, Params>;

struct Op {
  using Args = GatedDeltaRuleUpdateArgs;
  using Problem = delta_step::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::delta_step
