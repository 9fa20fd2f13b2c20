// paged_attention, as runtime/operation.h drives it.
#pragma once

#include "core/checks.h"
#include "ops/attention/algorithm.h"
#include "ops/attention/paged_attention/params.h"
#include "plait/attention.h"
#include "runtime/operation.h"

namespace plait::attention {

struct Problem {
  Params params;  ///< Without what comes from the plan.
  Device device;
  Config config;   ///< With the call's fields set, and the plan's still zero.
  int query_len;   ///< The most tokens that a sequence is expected to have.
  bool mappable;   ///< The cache fits tensor maps.
  bool adjoining;  ///< In it, each of a token's heads follows the one before.
  bool dependent;
  Workspace workspace;
  Algorithm algorithm;

  std::array<i64, 4> cache_bytes() const {
    return {params.cache.pages, params.cache.page_size.value, params.cache.heads,
            config.row_bytes()};
  }
};

struct Schedule : Launch {
  Config config{};
  Partition partition{};
  Prefetching prefetching{};
  Launch merge{};

  std::vector<Kernel> kernels() const { return {kernel, merge.kernel}; }

  /// The problem's Params, with all that the plan adds but the tensor maps.
  Params complete(const Problem& problem) const;
};

struct Op {
  using Args = PagedAttentionArgs;
  using Problem = attention::Problem;

  static Problem check(const Args& args);
  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Schedule& plan);
  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream);
};

}  // namespace plait::attention
