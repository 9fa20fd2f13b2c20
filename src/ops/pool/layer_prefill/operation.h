// layer_prefill, as runtime/operation.h drives it. It is the convolution's, the family's and the
// norm's operations in turn, with its own work on the slots around them (params.h).
#pragma once

#include <variant>

#include "ops/conv/causal_conv1d_prefill/operation.h"
#include "ops/delta/gated_delta_rule_prefill/operation.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "ops/norm/gated_rms_norm/operation.h"
#include "ops/pool/layer_prefill/params.h"
#include "plait/layers.h"

namespace plait::pool::prefill {

struct Problem {
  std::variant<ssd::Problem, delta_prefill::Op::Problem> scan;
  Device device;
  plait::prefill::Algorithm algorithm;
  bool dependent;
  Workspace workspace;
  i64 own_bytes;  ///< Of the workspace. The scan has the rest.
  int heads;

  std::optional<Gather> gather;
  std::optional<Slots> slots;
  conv_prefill::Problem conv;
  std::optional<norm::Problem> norm;
  std::optional<Pads> pads;
};

/// Its own fields are the scan's.
struct Schedule : Launch {
  Launch gather, slots, norm, pads;
  conv_prefill::Schedule conv;
  plait::prefill::Schedule scan;

  std::vector<Kernel> kernels() const;
};

struct Op {
  using Args = LayerPrefillArgs;
  using Problem = prefill::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Schedule& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::pool::prefill
