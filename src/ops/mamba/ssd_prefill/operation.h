// ssd_prefill, as runtime/operation.h drives it.
#pragma once

#include "core/checks.h"
#include "ops/mamba/ssd_prefill/params.h"
#include "plait/mamba.h"
#include "runtime/operation.h"

namespace plait::ssd {

enum class Algorithm { automatic, sequential, mma, wgmma };
inline constexpr std::array algorithm_names{"auto", "sequential", "mma", "wgmma"};

struct Problem {
  Params params;  ///< Without the tensor maps and the split, which come from the plan.
  Device device;
  Config config;  ///< With the call's fields set, and the plan's still zero.
  int heads, groups;
  bool strided;   ///< One of x, B, C, z and out has a last axis that is not contiguous.
  int alignment;  ///< Of the rows of x, B, C, z and out.
  bool mappable;  ///< All of those fit tensor maps.
  bool paired;    ///< States' rows are aligned to two elements.
  Workspace workspace;
  Algorithm algorithm;

  std::array<i64, 3> channel_shape() const {
    return {params.packing.tokens, heads, config.head_dim};
  }
  std::array<i64, 3> vector_shape() const { return {params.packing.tokens, groups, config.dstate}; }
};

struct Schedule : Launch {
  Config config{};
  int span = 0, stations = 0;
  Launch summary;  ///< Runs first, if there are stations.

  std::vector<Kernel> kernels() const {
    return stations > 0 ? std::vector{kernel, summary.kernel} : std::vector{kernel};
  }
};

struct Op {
  using Args = SsdPrefillArgs;
  using Problem = ssd::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::ssd
