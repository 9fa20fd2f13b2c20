// Thresholds are from sweeps on an H100 (benchmarks/sweep.py); other architectures inherit them.
#include "ops/mamba/ssd_prefill/operation.h"

namespace plait::ssd {
namespace {

using prefill::Algorithm;

constexpr const char* scope = "ssd";
constexpr std::array<KernelTemplate, 4> templates{{
    {},
    {"ops/mamba/ssd_prefill/sequential.cuh", scope, "sequential"},
    {"ops/mamba/ssd_prefill/mma.cuh", scope, "mma"},
    {"ops/mamba/ssd_prefill/wgmma.cuh", scope, "wgmma"},
}};

Launch launch_of(Algorithm algorithm, const Config& c, i64 across, i64 items) {
  return prefill::launch_of(algorithm, templates[static_cast<int>(algorithm)], c, across, items);
}

int stages_that_fit(const Config& c, const Target& target) {
  return clamped(target.shared_bytes / c.stage_bytes(), 1, 4);
}

// The most tokens that one block should run alone, or 0 if no sequence is worth cutting.
int span_of(const Problem& problem, int across, const Target& target) {
  const Packing& packing = problem.params.packing;
  // Where the cuts fall follows from the other sequences' lengths.
  if (target.batch_invariant) return 0;
  // A summary costs about half of what its segment does, so fewer than four segments gain nothing;
  // and each segment reads all the summaries before it, so many cost more than they gain.
  const int segments = lesser(target.sm_count / across, 16);
  const int sequences = prefill::even_sequences(problem, target);
  const int each = segments / sequences;
  if (each < 4 || packing.tokens / sequences < (each < 8 ? 2048 : 512)) return 0;
  return static_cast<int>(
      greater<i64>(round_up<i64>(ceil_div<i64>(packing.tokens, segments), tile_size), 128));
}

Schedule plan_sequential(const Problem& problem) {
  const Config& c = problem.config;
  const i64 across = i64{problem.heads} * ceil_div(c.head_dim, sequential_tile);
  return Schedule::of(
      launch_of(Algorithm::sequential, c, across, problem.params.packing.sequences_to_visit()));
}

Schedule plan_chunked(Algorithm algorithm, const Problem& problem, const Target& target,
                      const Tuning& tune) {
  const Packing& packing = problem.params.packing;
  Config c = problem.config;
  const bool hopper = algorithm == Algorithm::wgmma;
  plan_copies(c, problem, algorithm, tune);

  // Two units share the traffic and the product of B and C, but halve the blocks.
  const int units = problem.heads * c.head_units();
  const bool can_take_two_units =
      hopper && c.panels() <= 2 && c.heads_per_group * c.head_units() % 2 == 0;
  const bool many_units = prefill::exceeds_one_wave(i64{units} * packing.sequences, target);
  const bool cut_only_with_two_units =
      can_take_two_units && span_of(problem, units, target) == 0 &&
      span_of(problem, units / 2, target) > 0 &&
      packing.tokens / prefill::even_sequences(problem, target) >= 4096;
  c.units = can_take_two_units ? tune("units", many_units || cut_only_with_two_units ? 2 : 1) : 1;
  c.stages = lesser(tune("stages", 4), stages_that_fit(c, target));

  const int across = units / c.units;
  const auto split =
      prefill::Split::of(packing.tokens, tune("span", span_of(problem, across, target)));
  Schedule plan{
      {launch_of(algorithm, c, across, split.segment_slots + packing.sequences_to_visit())},
      c,
      split,
      c.summary_bytes(),
      units,
      tile_size,
      {}};
  plan.workspace_bytes = c.summary_bytes() * units * split.segment_slots;

  c.summary = true;
  c.D = c.z = c.kept = DType::none;
  c.stages = stages_that_fit(c, target);
  plan.before[0] = {launch_of(algorithm, c, across, split.segment_slots)};
  return plan;
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm = choose_algorithm(problem.config, problem, target);
  if (target.arch == 0) return Schedule::of(cpu_launch("chunked", tune));
  Schedule plan = algorithm == Algorithm::sequential
                      ? plan_sequential(problem)
                      : plan_chunked(algorithm, problem, target, tune);
  plan.dependent = problem.params.dependent && target.arch >= 90;
  return plan;
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  Params p = problem.params;
  launch_all(problem, plan, p, &p, stream);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  return notes_of(problem.config, problem.params, problem, target);
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  return traffic_of(problem);
}

}  // namespace plait::ssd
