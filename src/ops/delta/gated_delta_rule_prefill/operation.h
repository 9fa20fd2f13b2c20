// gated_delta_rule_prefill, as runtime/operation.h drives it.
#pragma once

#include "ops/common/prefill/plan.h"
#include "ops/delta/gated_delta_rule_prefill/params.h"
#include "plait/delta_rule.h"
#include "runtime/operation.h"

namespace plait::delta_prefill {

using Problem = prefill::Problem<Config, Params>;
using prefill::Schedule;

struct Op {
  using Args = GatedDeltaRulePrefillArgs;
  using Problem = delta_prefill::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::optional<Problem> without_workspace(const Problem& problem);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::delta_prefill
