// causal_conv1d_prefill, as runtime/operation.h drives it.
#pragma once

#include "core/checks.h"
#include "ops/conv/causal_conv1d_prefill/params.h"
#include "plait/conv.h"
#include "runtime/operation.h"

namespace plait::conv_prefill {

struct Problem {
  Device device;
  Config config;
  Params params;
  i64 rows;  ///< Of x: its sequences, or 1 if they are packed.
  bool in_place;
  Workspace workspace;
};

struct Schedule : Launch {
  Config config{};
  int ahead = 0;
  Launch copy;  ///< Runs first, if the config is `copying`.

  bool is_one_launch() const { return !config.copying; }
  std::vector<Kernel> kernels() const {
    return config.copying ? std::vector{kernel, copy.kernel} : std::vector{kernel};
  }
};

struct Op {
  using Args = CausalConv1dPrefillArgs;
  using Problem = conv_prefill::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::conv_prefill
