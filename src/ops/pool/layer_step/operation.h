// layer_step, as runtime/operation.h drives it. A pool without a log takes the family's fused step.
#pragma once

#include <variant>

#include "ops/delta/gated_delta_rule_layer_step/operation.h"
#include "ops/mamba/mamba2_layer_step/operation.h"
#include "ops/pool/objects.h"
#include "runtime/operation.h"

namespace plait::pool::step {

struct Logged {
  Config config;
  Params params;
  bool can_align;  ///< The layer's sizes and weights allow `config.aligned`.
};

struct Problem {
  Device device;
  layer::Algorithm algorithm;
  std::variant<Logged, mamba2_layer::Op::Problem, delta_layer::Op::Problem> call;
};

struct Op {
  using Args = LayerStepArgs;
  using Problem = step::Problem;

  static Problem check(const Args& args);
  static layer::Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const layer::Schedule& plan, Stream stream);
};

/// The same for a pool with a log.
layer::Schedule plan_logged(const Logged& call, layer::Algorithm algorithm, const Target& target,
                            const Tuning& tune);
/// `plan_logged`, which this thread spares itself if its last step had the same plan.
layer::Schedule cached_plan(const Logged& call, layer::Algorithm algorithm, const Target& target,
                            const Tuning& tune);
std::vector<std::string> notes_of(const Logged& call, const Target& target);
std::vector<Logged> traffic_of(const Logged& call);
void run_logged_on_cpu(const Logged& call, const Launch& plan);

}  // namespace plait::pool::step
