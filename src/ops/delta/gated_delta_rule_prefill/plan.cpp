// The figures behind each choice are in docs/performance.md. They are from an H100; other
// architectures inherit them.
#include "ops/delta/gated_delta_rule_prefill/operation.h"

namespace plait::delta_prefill {
namespace {

using prefill::Algorithm;

constexpr const char* scope = "delta_prefill";
constexpr std::array<KernelTemplate, 4> templates{{
    {},
    {"ops/delta/gated_delta_rule_prefill/sequential.cuh", scope, "sequential"},
    {"ops/delta/gated_delta_rule_prefill/mma.cuh", scope, "mma"},
    {"ops/delta/gated_delta_rule_prefill/wgmma.cuh", scope, "wgmma"},
}};
constexpr KernelTemplate chain{"ops/delta/gated_delta_rule_prefill/chain.cuh", scope, "chain"};

Launch launch_of(Algorithm algorithm, const Config& c, i64 across, i64 items) {
  return prefill::launch_of(algorithm, templates[static_cast<int>(algorithm)], c, across, items);
}

prefill::Layout layout_on(const Target& target, const Problem& problem) {
  prefill::Layout layout = static_cast<const prefill::Layout&>(problem);
  Config smallest = problem.config;
  smallest.units = smallest.solvers = smallest.stages = 1;
  if (layout.untileable == nullptr && smallest.shared_bytes() > target.shared_bytes) {
    layout.untileable = "a chunk of keys this long does not fit in this GPU's shared memory";
  }
  return layout;
}

bool can_pair(Algorithm algorithm, const Config& c) {
  return algorithm == Algorithm::wgmma && c.panels() <= 2 && c.covered_units() % 2 == 0;
}

// Microseconds, if one sequence has all the tokens and is cut into that many segments.
double estimate(Algorithm algorithm, const Problem& problem, const Target& target, int segments) {
  Config c = problem.config;
  const auto pass = [&](bool summary, i64 items, double chunk_alone, double chunk_paired) {
    c.summary = summary;
    const i64 units = items * problem.heads * c.covered_units();
    const bool paired = can_pair(algorithm, c) && prefill::crowds(units, target);
    const i64 waves = ceil_div<i64>(units, i64{target.sm_count} * (paired ? 2 : 1));
    return static_cast<double>(waves) * (paired ? chunk_paired : chunk_alone);
  };
  const double chunks = static_cast<double>(problem.params.packing.tokens) / tile / segments;
  const double chain_time = segments > 1 ? 10 + 1.2 * segments : 0;
  return chunks * (pass(true, segments - 1, 1.45, 2.55) + pass(false, segments, 1.8, 3.1)) +
         chain_time;
}

// How many segments to cut the tokens into.
int segments_of(Algorithm algorithm, const Problem& problem, const Target& target) {
  if (target.batch_invariant) return 1;
  const auto time = [&](int segments) { return estimate(algorithm, problem, target, segments); };
  // Each segment adds a state to the workspace.
  const int most = lesser(target.sm_count / greater(problem.heads, 1), 16);
  int best = 1;
  for (int more = 2; more <= most; ++more) best = time(more) < time(best) ? more : best;
  if (best > 1 && problem.segments > 0) return problem.segments;

  const int sequences = problem.params.packing.sequences;
  const double gain = time(1) / time(best);
  // Among several sequences there may be no long one, and the launches would be for nothing.
  if (sequences > 1 && gain < 1.5) return 1;
  // Even sequences that do as well side by side stay whole.
  return sequences >= gain ? lesser(best, sequences) : best;
}

// Two units share the solve, but halve the blocks. One leaves registers for a second solver.
Launch plan_pass(Algorithm algorithm, Config& c, int heads, i64 busy_items, i64 items,
                 const Target& target, const Tuning& tune) {
  const bool hopper = algorithm == Algorithm::wgmma;
  const int units = heads * c.covered_units();
  c.units = can_pair(algorithm, c) ? tune(c.summary ? "summary_units" : "units",
                                          prefill::crowds(units * busy_items, target) ? 2 : 1)
                                   : 1;
  c.solvers = hopper && c.units == 1 && c.panels() <= 2 ? tune("solvers", 2) : 1;
  c.stages = tune("stages", 4);
  while (c.stages > 1 && c.shared_bytes() > target.shared_bytes) --c.stages;
  // A solver that is a whole lap ahead would mistake the lap that it waits for.
  c.solvers = lesser(c.solvers, c.stages);
  return launch_of(algorithm, c, units / c.units, items);
}

Schedule plan_chunked(Algorithm algorithm, const Problem& problem, const Target& target,
                      const Tuning& tune) {
  const Packing& packing = problem.params.packing;
  Config c = problem.config;
  plan_copies(c, problem, algorithm, tune);
  const int segments = segments_of(algorithm, problem, target);
  const i64 span = segments > 1 ? round_up<i64>(ceil_div<i64>(packing.tokens, segments), tile) : 0;
  const auto split = prefill::Split::of(packing.tokens, tune("span", static_cast<int>(span)));
  Schedule plan = Schedule::of(
      plan_pass(algorithm, c, problem.heads, greater(packing.sequences, split.stations),
                split.stations + packing.sequences_to_visit(), target, tune));
  plan.config = static_cast<const prefill::Config&>(c);
  plan.split = split;

  c.summary = true;
  c.initial = c.kept = DType::none;
  c.paired = true;
  plan.before[0] =
      plan_pass(algorithm, c, problem.heads, split.stations - 1, split.stations, target, tune);
  plan.summary_bytes = i64{tile} * c.summary_row_bytes();
  plan.summary_units = problem.heads * c.covered_units();
  plan.workspace_bytes = plan.summary_bytes * plan.summary_units * split.stations;

  Config links{};
  links.initial = problem.config.initial;
  links.head_dim = c.head_dim;
  links.dstate = c.dstate;
  links.summary = links.chaining = true;
  plan.before[1] =
      prefill::launch_of(algorithm, chain, links,
                         i64{problem.heads} * c.head_units() * (tile / chain_rows), split.stations);
  return plan;
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Config& c = problem.config;
  const Algorithm algorithm = choose_algorithm(c, layout_on(target, problem), target);
  if (target.arch == 0) return Schedule::of(cpu_launch("sequential", tune));
  if (algorithm != Algorithm::sequential) return plan_chunked(algorithm, problem, target, tune);
  const i64 across = i64{problem.heads} * ceil_div(c.head_dim, sequential_tile);
  return Schedule::of(launch_of(algorithm, c, across, problem.params.packing.sequences_to_visit()));
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  Params p = problem.params;
  launch_all(problem, plan, p, &p, stream);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  return notes_of(problem.config, layout_on(target, problem), target);
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems = traffic_of(problem);
  // The longest sequences have the most segments, and the fewest may need other kernels.
  for (std::size_t i = problems.size(); i-- > 0;) {
    problems.push_back(problems[i]);
    problems.back().segments = 2;
  }
  return problems;
}

}  // namespace plait::delta_prefill
