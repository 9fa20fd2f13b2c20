#include "ops/pool/layer_prefill/operation.h"
#include "runtime/threads.h"

namespace plait::pool::prefill {
namespace {

constexpr KernelTemplate gather_kernel{"ops/pool/layer_prefill/gather.cuh", "pool::prefill::gather",
                                       "simple"};
constexpr KernelTemplate slots_kernel{"ops/pool/layer_prefill/slots.cuh", "pool::prefill::slots",
                                      "simple"};
constexpr KernelTemplate pads_kernel{"ops/pool/layer_prefill/pads.cuh", "pool::prefill::pads",
                                     "simple"};

// Calls `visit(scan, Op{})` with the operation that has checked it.
template <class Visit>
auto with_scan(const Problem& problem, Visit visit) {
  if (const auto* scan = std::get_if<0>(&problem.scan)) return visit(*scan, ssd::Op{});
  return visit(std::get<1>(problem.scan), delta_prefill::Op{});
}

bool has_copies(const Problem& problem) {
  return problem.slots && problem.slots->copy_memory.state != nullptr;
}

Slots after_scan(Slots slots) {
  slots.after = true;
  return slots;
}

void prepare_on_cpu(const Slots& p, int heads) {
  parallel_for(i64{p.items()} * heads, 1, [&](i64 begin, i64 end) {
    Scratch scratch;
    for (i64 i = begin; i < end; ++i)
      prepare_head(p, static_cast<int>(i / heads), static_cast<int>(i % heads), scratch);
  });
}

}  // namespace

std::vector<Kernel> Schedule::kernels() const {
  std::vector<Kernel> found = scan.kernels();
  found.push_back(conv.kernel);
  for (const Launch* each : {&gather, &slots, &norm, &pads}) {
    if (each->threads > 0) found.push_back(each->kernel);
  }
  return found;
}

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  Schedule plan{};
  plan.conv = conv_prefill::Op::plan(problem.conv, target, tune);
  plan.scan =
      with_scan(problem, [&](const auto& scan, auto op) { return op.plan(scan, target, tune); });
  if (problem.norm) plan.norm = norm::Op::plan(*problem.norm, target, tune);
  static_cast<Launch&>(plan) = plan.scan;
  plan.workspace_bytes += problem.own_bytes;

  const auto launch_of = [&](const KernelTemplate& source, Config c, std::array<i64, 3> grid,
                             int shared_bytes = 0) {
    return Launch{.kernel = {source, c},
                  .grid = grid,
                  .threads = c.threads(),
                  .shared_bytes = shared_bytes,
                  .dependent = problem.dependent && target.arch >= 90};
  };
  if (problem.gather) plan.gather = launch_of(gather_kernel, {8}, {problem.gather->tokens, 1, 1});
  if (problem.slots)
    plan.slots = launch_of(slots_kernel, {Config::most_warps},
                           grid_of(problem.heads, problem.slots->items()), Scratch::gpu_bytes);
  if (problem.pads)
    plan.pads =
        launch_of(pads_kernel, {8}, grid_of(16, problem.pads->packing.sequences_to_visit()));
  return plan;
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  const auto run = [&](const Launch& each, const auto& params) {
    launch(each, &params, problem.device, stream);
  };
  if (problem.gather) run(plan.gather, *problem.gather);
  if (problem.slots) run(plan.slots, *problem.slots);
  conv_prefill::Op::run_on_gpu(problem.conv, plan.conv, stream);
  with_scan(problem, [&](const auto& scan, auto op) { op.run_on_gpu(scan, plan.scan, stream); });
  if (has_copies(problem)) run(plan.slots, after_scan(*problem.slots));
  if (problem.norm) run(plan.norm, problem.norm->params);
  if (problem.pads) run(plan.pads, *problem.pads);
}

void Op::run_on_cpu(const Problem& problem, const Schedule& plan) {
  if (problem.gather) {
    parallel_for(problem.gather->tokens, 16, [&](i64 begin, i64 end) {
      for (i64 token = begin; token < end; ++token)
        gather_token(*problem.gather, static_cast<int>(token));
    });
  }
  if (problem.slots) prepare_on_cpu(*problem.slots, problem.heads);
  conv_prefill::Op::run_on_cpu(problem.conv, plan.conv);
  with_scan(problem, [&](const auto& scan, auto op) { op.run_on_cpu(scan, plan.scan); });
  if (has_copies(problem)) prepare_on_cpu(after_scan(*problem.slots), problem.heads);
  if (problem.norm) norm::Op::run_on_cpu(*problem.norm, plan.norm);
  for (int i = 0; problem.pads && i < problem.pads->packing.sequences_to_visit(); ++i)
    zero_pads(*problem.pads, i, 0, 1);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes =
      with_scan(problem, [&](const auto& scan, auto op) { return op.notes(scan, target); });
  const auto add = [&](const std::vector<std::string>& more) {
    std::copy_if(more.begin(), more.end(), std::back_inserter(notes), [&](const std::string& note) {
      return std::find(notes.begin(), notes.end(), note) == notes.end();
    });
  };
  add(conv_prefill::Op::notes(problem.conv, target));
  if (problem.norm) add(norm::Op::notes(*problem.norm, target));
  return notes;
}

// No operation's plan depends on another's, so each varies alone.
std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems;
  for (const auto& conv : conv_prefill::Op::traffic(problem.conv, target))
    problems.emplace_back(problem).conv = conv;
  with_scan(problem, [&](const auto& scan, auto op) {
    for (const auto& each : op.traffic(scan, target)) {
      problems.emplace_back(problem).scan = each;
    }
  });
  if (problem.norm) {
    for (const auto& norm : norm::Op::traffic(*problem.norm, target))
      problems.emplace_back(problem).norm = norm;
  }
  return problems;
}

}  // namespace plait::pool::prefill
