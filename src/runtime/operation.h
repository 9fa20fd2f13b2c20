// The one path that every call takes: arguments -> check -> problem -> plan -> kernel or CPU.
#pragma once

#include <algorithm>
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/checks.h"
#include "plait/error.h"
#include "runtime/context.h"
#include "runtime/kernel_cache.h"
#include "runtime/launch.h"
#include "runtime/tuning.h"

namespace plait {

/// An operation's folder defines one such struct. Its Problem has `device`, and `params`, which is
/// the kernel's parameter. An operation that does more than launch one kernel with that has a plan
/// type derived from Launch, with `kernels()`, and `Op::run_on_gpu(problem, plan, stream)`.
/// All those kernels are loaded before it runs, unless the plan's own grid is empty, which must
/// mean that the call has no work. A plan may spare itself that with `is_one_launch()`.
///
/// `Op::without_workspace(problem)`, if there is one, may give the problem to plan when that is
/// short.
///
/// A Problem has `algorithm` if the planner has a choice. Otherwise the argument is checked here.
template <class Op>
concept Operation = requires(const typename Op::Args& args, const typename Op::Problem& problem,
                             const Target& target, const Tuning& tuning) {
  // The only place that validates.
  { Op::check(args) } -> std::same_as<typename Op::Problem>;
  // Pure. Throws if a forced algorithm cannot serve the problem.
  { Op::plan(problem, target, tuning) } -> std::derived_from<Launch>;
  // What keeps the problem off the fastest path.
  { Op::notes(problem, target) } -> std::same_as<std::vector<std::string>>;
  // One problem for each class of batch, length and alignment that the planner tells apart.
  { Op::traffic(problem, target) } -> std::same_as<std::vector<typename Op::Problem>>;
  Op::run_on_cpu(problem, Op::plan(problem, target, tuning));
};

namespace operation {

inline Target resolve(const std::optional<Target>& wanted, Device device, Stream stream) {
  Target target = wanted ? *wanted : target_of_stream(device, stream);
  require_supported(target);
  target.batch_invariant = target.batch_invariant || is_batch_invariant();
  return target;
}

template <Operation Op>
void check_lone_algorithm(const typename Op::Args& args, const typename Op::Problem& problem,
                          const Launch& plan) {
  if constexpr (
      requires { args.algorithm; } && !requires { problem.algorithm; }) {
    if (args.algorithm != "auto")
      choose("algorithm", args.algorithm, std::array{"auto", plan.algorithm});
  }
}

/// Otherwise a missing kernel could stop a call whose first launch has moved the states on.
template <class Schedule>
void load_before_launching(const Schedule& plan, Device device) {
  if constexpr (requires { plan.is_one_launch(); }) {
    if (plan.is_one_launch()) return;
  }
  if (!plan.is_empty()) load_kernels(plan.kernels(), device);
}

template <Operation Op>
auto tuned_plan(const typename Op::Problem& problem, const Target& target, const Tuning& tuning) {
  const Tuning own = tuning;  // NOLINT(performance-unnecessary-copy-initialization)
  auto plan = Op::plan(problem, target, own);
  own.require_all_read();
  return plan;
}

/// Returns 0; or, without running, the bytes of a workspace that the call needs and lacks.
template <Operation Op>
i64 try_to_run(const typename Op::Args& args, Stream stream, const Tuning& tuning,
               bool caller_allocates = true) {
  const typename Op::Problem problem = Op::check(args);
  Target target = resolve({}, problem.device, stream);
  auto plan = tuned_plan<Op>(problem, target, tuning);
  check_lone_algorithm<Op>(args, problem, plan);
  if constexpr (requires { problem.workspace; }) {
    if (problem.workspace.bytes < plan.workspace_bytes) {
      // A workspace that was sized for the whole GPU serves a green context too.
      if (const int whole = Target::of(problem.device).sm_count; target.sm_count < whole) {
        target.sm_count = whole;
        auto wider = tuned_plan<Op>(problem, target, tuning);
        if (wider.workspace_bytes < plan.workspace_bytes) plan = wider;
      }
    }
    if constexpr (requires { Op::without_workspace(problem); }) {
      if (problem.workspace.bytes < plan.workspace_bytes && (args.workspace || !caller_allocates)) {
        if (const auto other = Op::without_workspace(problem))
          plan = tuned_plan<Op>(*other, target, tuning);
      }
    }
    if (problem.workspace.bytes < plan.workspace_bytes) {
      if (!args.workspace) return plan.workspace_bytes;
      fail<ValueError>("workspace has ", problem.workspace.bytes, " bytes; expected at least ",
                       plan.workspace_bytes, ", the plan's workspace_bytes");
    }
  }
  if (target.arch == 0) {
    Op::run_on_cpu(problem, plan);
  } else if constexpr (requires { Op::run_on_gpu(problem, plan, stream); }) {
    load_before_launching(plan, problem.device);
    Op::run_on_gpu(problem, plan, stream);
  } else {
    launch(plan, &problem.params, problem.device, stream);
  }
  return 0;
}

template <Operation Op>
void run(const typename Op::Args& args, Stream stream) {
  if (const i64 lacking = try_to_run<Op>(args, stream, {}, false)) {
    fail<ValueError>("workspace is absent; expected at least ", lacking,
                     " bytes, the plan's workspace_bytes");
  }
}

template <Operation Op>
Plan explain(const typename Op::Args& args, const std::optional<Target>& wanted,
             const Tuning& tuning = {}, Stream stream = nullptr) {
  const typename Op::Problem problem = Op::check(args);
  const Target target = resolve(wanted, problem.device, stream);
  const auto planned = tuned_plan<Op>(problem, target, tuning);
  check_lone_algorithm<Op>(args, problem, planned);
  Plan plan = describe(planned, target);
  plan.notes = Op::notes(problem, target);
  return plan;
}

/// The kernels of a call, and which device they are for.
struct KernelList {
  std::vector<Kernel> kernels;
  Target target;

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> text(kernels.size());
    std::transform(kernels.begin(), kernels.end(), text.begin(), std::mem_fn(&Kernel::name));
    return text;
  }

  std::vector<std::string> store() const {
    store_kernels(kernels, target.arch);
    return names();
  }
};

/// The call's own kernels first, then with `all_traffic` every other that calls like it can need.
template <Operation Op>
KernelList kernels(const typename Op::Args& args, const std::optional<Target>& wanted,
                   bool all_traffic = true, const Tuning& tuning = {}, Stream stream = nullptr) {
  const typename Op::Problem problem = Op::check(args);
  const Target target = resolve(wanted, problem.device, stream);
  if (target.arch == 0) {
    fail<ValueError>("target is cpu, which has no kernels to compile; expected a GPU or 'sm_XX'");
  }
  std::vector<typename Op::Problem> variants;
  if (all_traffic) variants = Op::traffic(problem, target);
  variants.insert(variants.begin(), problem);
  std::vector<Kernel> found;
  const Tuning own = tuning;  // NOLINT(performance-unnecessary-copy-initialization)
  for (const auto& variant : variants) {
    const auto plan = Op::plan(variant, target, own);
    check_lone_algorithm<Op>(args, variant, plan);
    for (const Kernel& kernel : plan.kernels()) {
      if (std::find(found.begin(), found.end(), kernel) == found.end()) found.push_back(kernel);
    }
  }
  own.require_all_read();
  return {found, target};
}

}  // namespace operation
}  // namespace plait

// Defines an operation's three public functions, in namespace plait.
#define PLAIT_DEFINE_OPERATION(function, Op)                                                       \
  void function(const Op::Args& args, Stream stream) { operation::run<Op>(args, stream); }         \
  Plan explain(const Op::Args& args, const std::optional<Target>& target) {                        \
    return operation::explain<Op>(args, target);                                                   \
  }                                                                                                \
  std::vector<std::string> precompile(const Op::Args& args, const std::optional<Target>& target) { \
    return operation::kernels<Op>(args, target).store();                                           \
  }
