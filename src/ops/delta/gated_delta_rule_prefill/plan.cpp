// Thresholds are from sweeps on an H100 (benchmarks/sweep.py); other architectures inherit them.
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
constexpr KernelTemplate kda{"ops/delta/gated_delta_rule_prefill/kda.cuh", scope, "kda"};
constexpr KernelTemplate state_passing{"ops/delta/gated_delta_rule_prefill/state_passing.cuh",
                                       scope, "state_passing"};

// The second of two segments could only wait for the first.
constexpr int least_segments = 3;

Launch launch_of(Algorithm algorithm, const Config& c, i64 across, i64 items) {
  const KernelTemplate& source = c.preparers > 0 ? kda : templates[static_cast<int>(algorithm)];
  return prefill::launch_of(algorithm, source, c, across, items);
}

prefill::Layout layout_on(const Target& target, const Problem& problem) {
  prefill::Layout layout = static_cast<const prefill::Layout&>(problem);
  Config smallest = problem.config;
  smallest.units = smallest.solvers = smallest.stages = 1;
  if (smallest.gates.per_channel) smallest.stages += smallest.preparers = 1;
  if (layout.untileable == nullptr && smallest.shared_bytes() > target.shared_bytes) {
    layout.untileable = "a chunk of keys this long does not fit in this GPU's shared memory";
  }
  return layout;
}

bool can_take_two_units(Algorithm algorithm, const Config& c) {
  return (algorithm == Algorithm::wgmma || c.gates.per_channel) && c.panels() <= 2 &&
         c.covered_units() % 2 == 0;
}

// Microseconds for 64 tokens, with one unit to a block or with two.
double scan_time(const Config& c, int units) {
  return (c.gates.per_channel ? std::array{3.9, 5.8} : std::array{1.65, 3.1})[units - 1];
}
double summary_time(const Config& c, int units) {
  return (c.gates.per_channel ? std::array{3.05, 4.25} : std::array{1.25, 1.8})[units - 1];
}

// The first segment and the summaries, which run side by side and should end together.
struct FirstLaunches {
  int scan_units, summary_units;
  bool fits;

  double first_share(const Config& c) const {
    return summary_time(c, summary_units) / scan_time(c, scan_units);
  }
};

FirstLaunches first_launches_of(Algorithm algorithm, const Problem& problem, const Target& target,
                                int segments) {
  Config summary = problem.config;
  summary.summary = true;
  const auto with = [&](bool two_unit_scan, bool two_unit_summaries) {
    const int scan_units = two_unit_scan && can_take_two_units(algorithm, problem.config) ? 2 : 1;
    const int summary_units = two_unit_summaries && can_take_two_units(algorithm, summary) ? 2 : 1;
    const i64 blocks = problem.config.covered_units() / scan_units +
                       i64{segments - 2} * summary.covered_units() / summary_units;
    return FirstLaunches{scan_units, summary_units, blocks * problem.heads <= target.sm_count};
  };
  if (with(false, false).fits) return with(false, false);
  return with(!with(false, true).fits, true);
}

// Two units share the solve, but halve the blocks.
int units_of(Algorithm algorithm, const Problem& problem, const Target& target, i64 busy_items) {
  const i64 units = busy_items * problem.heads * problem.config.covered_units();
  return can_take_two_units(algorithm, problem.config) && prefill::exceeds_one_wave(units, target)
             ? 2
             : 1;
}

// Microseconds, if one sequence has all the tokens and is cut into that many segments.
double estimate(Algorithm algorithm, const Problem& problem, const Target& target, int segments) {
  const int items = greater(segments - 1, 1);
  const int units = units_of(algorithm, problem, target, items);
  const i64 blocks = i64{items} * problem.heads * problem.config.covered_units() / units;
  const double scan = static_cast<double>(ceil_div<i64>(blocks, target.sm_count)) *
                      scan_time(problem.config, units);
  const double chunks = static_cast<double>(problem.params.packing.tokens) / tile_size;
  if (segments == 1) return chunks * scan;
  const FirstLaunches first = first_launches_of(algorithm, problem, target, segments);
  return chunks / (first.first_share(problem.config) + items) *
             (summary_time(problem.config, first.summary_units) + scan) +
         13.5 + 1.5 * segments;
}

// Microseconds, if short sequences fill the GPU. Each costs a few chunks to start and to end.
double even_time(const Problem& problem, const Target& target) {
  const Packing& packing = problem.params.packing;
  const double chunks = static_cast<double>(packing.tokens) / tile_size + 2.5 * packing.sequences;
  return chunks * scan_time(problem.config, 2) / 2 * problem.heads *
         problem.config.covered_units() / target.sm_count;
}

// How many segments to cut the tokens into.
int segments_of(Algorithm algorithm, const Problem& problem, const Target& target) {
  if (target.batch_invariant) return 1;
  const auto time = [&](int segments) { return estimate(algorithm, problem, target, segments); };
  // Each segment but the last adds a state to the workspace.
  const int most = lesser(target.sm_count / greater(problem.heads, 1), 16) + 1;
  int best = 1;
  for (int more = least_segments; more <= most; ++more) {
    if (first_launches_of(algorithm, problem, target, more).fits && time(more) < time(best))
      best = more;
  }
  if (best > 1 && problem.segments > 0) return problem.segments;

  const int sequences = problem.params.packing.sequences;
  const double gain = time(1) / time(best);
  // Among several sequences there may be no long one, and the launches would cost 11 us for
  // nothing.
  const double brief = problem.config.gates.per_channel ? 250 : 150;
  if (sequences > 1 && gain < 1.5 && even_time(problem, target) < brief) return 1;
  // Even sequences that do as well side by side stay whole.
  if (sequences >= gain) best = lesser(best, sequences);
  return best >= least_segments ? best : 1;
}

// A preparer holds a stage for as long as it works, so the ring has one more than there are.
void share_out_kda(Config& c, const Target& target, const Tuning& tune) {
  const int most = c.panels() <= 3 ? 8 : 4;  // For the scanners' registers.
  for (c.preparers = tune("preparers", most); c.preparers > 0; --c.preparers) {
    c.stages = c.preparers + 1;
    if (c.preparers == 1 || c.shared_bytes() <= target.shared_bytes) break;
  }
}

// The scanners keep up with two solvers: those of a cluster's two blocks, or two in a block of one
// unit.
Launch plan_pass(Algorithm algorithm, Config& c, int units, int heads, i64 items,
                 const Target& target, const Tuning& tune) {
  const bool hopper = algorithm == Algorithm::wgmma;
  c.units =
      can_take_two_units(algorithm, c) ? tune(c.summary ? "summary_units" : "units", units) : 1;
  if (c.gates.per_channel) {
    share_out_kda(c, target, tune);
    return launch_of(algorithm, c, heads * c.covered_units() / c.units, items);
  }
  const bool few_registers = hopper && c.panels() <= 2;
  const bool pairs = most_cluster_blocks(target) >= 2;
  c.clustered =
      pairs && few_registers && c.covered_units() / c.units % 2 == 0 && tune("clustered", 1) != 0;
  c.solvers = few_registers && c.units == 1 && !c.clustered ? tune("solvers", 2) : 1;
  c.stages = tune("stages", 4);
  while (c.stages > 1 && c.shared_bytes() > target.shared_bytes) --c.stages;
  // A solver that is a whole ring ahead would mistake the phase that it waits for.
  c.solvers = lesser(c.solvers, c.stages);
  c.clustered = c.clustered && c.stages % 2 == 0;
  Launch launch = launch_of(algorithm, c, heads * c.covered_units() / c.units, items);
  // Even blocks that exchange nothing go in clusters of two. Two neighbouring multiprocessors share
  // a cache of instructions, which one of these kernels fills.
  if (pairs && hopper && launch.grid[0] % 2 == 0) launch.cluster = 2;
  return launch;
}

// The launches before the last, as chunked.cuh describes them.
void plan_first_launches(Algorithm algorithm, const Problem& problem, Config c,
                         const Target& target, const Tuning& tune, Schedule& plan) {
  const int segment_slots = plan.split.segment_slots;
  const int first_segments = lesser(problem.params.packing.sequences, segment_slots - 1);
  const FirstLaunches first = first_launches_of(algorithm, problem, target, segment_slots);
  plan.split.first_weight =
      tune("first_weight", static_cast<int>(first.first_share(c) * prefill::segment_weight));
  plan.before[1] = {
      plan_pass(algorithm, c, first.scan_units, problem.heads, first_segments, target, tune), 0,
      true};

  c.summary = true;
  c.initial = c.kept = DType::none;
  c.paired = true;
  plan.before[0] = {
      plan_pass(algorithm, c, first.summary_units, problem.heads, segment_slots - 2, target, tune),
      1};
  plan.summary_bytes = i64{tile_size} * c.summary_row_bytes();
  plan.summary_units = problem.heads * c.covered_units();
  plan.workspace_bytes = plan.summary_bytes * plan.summary_units * (segment_slots - 1);

  Config passing{};
  passing.head_dim = c.head_dim;
  passing.dstate = c.dstate;
  passing.summary = passing.passes_states = true;
  const i64 across = i64{problem.heads} * c.head_units() * (tile_size / passing_rows);
  plan.before[2] = {prefill::launch_of(algorithm, state_passing, passing, across, first_segments),
                    0, true};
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
  plan_copies(c, problem, algorithm, tune);
  c.dense_decays = problem.dense_decays;
  const int segments = segments_of(algorithm, problem, target);
  const i64 span =
      segments > 1 ? round_up<i64>(ceil_div<i64>(packing.tokens, segments), tile_size) : 0;
  const auto split = prefill::Split::of(packing.tokens, tune("span", static_cast<int>(span)));
  const int skipped = split.segment_slots > 0 ? 1 : 0;  // No later segment has the first slot.
  const int later = split.segment_slots - skipped;
  const int units = units_of(algorithm, problem, target, greater(packing.sequences, later));
  Schedule plan = Schedule::of(plan_pass(algorithm, c, units, problem.heads,
                                         later + packing.sequences_to_visit(), target, tune));
  plan.skipped_items = skipped;
  plan.config = static_cast<const prefill::Config&>(c);
  plan.split = split;
  if (split.segment_slots > 0) plan_first_launches(algorithm, problem, c, target, tune, plan);
  return plan;
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm = choose_algorithm(problem.config, layout_on(target, problem), target);
  if (target.arch == 0) return Schedule::of(cpu_launch("sequential", tune));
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
  const Config& c = problem.config;
  std::vector<std::string> notes = notes_of(c, problem.params, layout_on(target, problem), target);
  if (target.arch != 0 && c.gates.per_channel && !problem.dense_decays) {
    notes.emplace_back(
        "the decays are not dense runs of four aligned elements, so they move one by one");
  }
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems = traffic_of(problem);
  // The longest sequences have the most segments, and the fewest may need other kernels.
  for (std::size_t i = problems.size(); i-- > 0;) {
    problems.push_back(problems[i]);
    problems.back().segments = least_segments;
  }
  for (std::size_t i = problem.config.gates.per_channel ? problems.size() : 0; i-- > 0;) {
    problems.push_back(problems[i]);
    problems.back().dense_decays = !problem.dense_decays;
  }
  return problems;
}

}  // namespace plait::delta_prefill
