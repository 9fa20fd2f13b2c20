// The plan and launches of a fused layer, for a family whose Config has `tiling_hints`. Its
// thresholds are from sweeps on an H100 (benchmarks/sweep.py).
#pragma once

#include "ops/common/layer/checks.h"
#include "ops/common/step/plan.h"
#include "plait/error.h"

namespace plait::layer {

struct Schedule : Launch {
  Launch finish;  ///< Of a split.

  bool is_one_launch() const { return finish.threads == 0; }
  std::vector<Kernel> kernels() const {
    return is_one_launch() ? std::vector{kernel} : std::vector{kernel, finish.kernel};
  }
};

/// Tiles a group for the blocks of one of the target's clusters.
/// Returns whether its threads need as few registers as the step's own, so that it streams as well.
bool tile_cluster(step::Config& c, const LayerConfig& layer, step::Footprint footprint,
                  step::TilingHints& hints, const Target& target, const Tuning& tune);

void tile_split(step::Config& c, step::Footprint footprint, step::TilingHints& hints,
                const Tuning& tune);

/// Why a cluster that is tiled so cannot serve the call, or null if it can.
const char* cluster_refusal(const Config& c, int shared_bytes, const Target& target);

/// `c` is the step's config, as planned.
Launch plan_finish(Config c, int groups, const step::Routing& p, const Target& target);

/// All of an operation but its check and its CPU back end.
template <class C, class P, const KernelTemplate& source>
struct Op {
  using Problem = layer::Problem<C, P>;

  static Schedule plan(const Problem& problem, const Target& target, const Tuning& tune) {
    const auto& p = problem.params;
    const bool forced = problem.algorithm == Algorithm::cluster;
    if (target.arch == 0 && forced)
      refuse_algorithm("cluster", target, "it needs a GPU", {"split"});
    if (target.arch == 0) return {cpu_launch("split", tune), {}};

    Fused<C> c = problem.config;
    plan_protocol(c, p, target);
    const step::Footprint footprint = footprint_of(c, problem.groups, p, target);
    const step::TilingHints step_alone = tiling_hints(c, footprint);
    step::TilingHints hints = step_alone;
    const auto launch_as = [&](const char* name) {
      return launch_of(name, source, c, problem.groups, p, target, hints, tune);
    };
    if (problem.algorithm != Algorithm::split) {
      c.clustered = true;
      const bool few_registers = tile_cluster(c, c, footprint, hints, target, tune);
      const char* reason = cluster_refusal({{c}, {c}}, c.shared_bytes(), target);
      if (reason != nullptr && forced) refuse_algorithm("cluster", target, reason, {"split"});
      if (reason == nullptr && (forced || few_registers || footprint <= step::Footprint::small)) {
        Schedule plan{launch_as("cluster"), {}};
        plan.cluster = c.group_blocks();
        return plan;
      }
      c.clustered = false;
    }
    hints = step_alone;
    tile_split(c, footprint, hints, tune);
    return {launch_as("split"), plan_finish({{c}, {c}}, problem.groups, p, target)};
  }

  static void run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
    if (plan.is_one_launch()) return launch(plan, &problem.params, problem.device, stream);
    FusedParams<P> p = problem.params;
    const Params finish{{p}, {p}};
    p.dependent = true;  // So that it releases the finish.
    launch(plan, &p, problem.device, stream);
    launch(plan.finish, &finish, problem.device, stream);
  }

  static std::vector<std::string> notes(const Problem& problem, const Target& target) {
    std::vector<std::string> found = notes_of(problem.config, problem.params, target);
    if (target.arch != 0 && !problem.config.norm.aligned) {
      found.emplace_back(
          "some groups of z, norm_weight or out are not whole aligned 16-byte chunks, so all move "
          "by the element");
    }
    return found;
  }

  static std::vector<Problem> traffic(const Problem& problem, const Target& target) {
    std::vector<Problem> problems;
    for (Problem variant : step::traffic_of(problem)) {
      norm::Config& norm = variant.config.norm;
      for (const bool aligned : {false, norm.size % norm.chunk() == 0}) {
        norm.aligned = aligned;
        try {
          plan(variant, target, {});
          problems.push_back(variant);
        } catch (const ValueError&) {
          // A forced cluster has no room for so many tokens, so such a call needs no kernel.
        }
      }
    }
    return problems;
  }
};

}  // namespace plait::layer
