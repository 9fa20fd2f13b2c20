// Thresholds are from sweeps on Hopper (benchmarks/sweep.py); other architectures inherit them.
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
constexpr KernelTemplate kda_mma{"ops/delta/gated_delta_rule_prefill/kda_mma.cuh", scope,
                                 "kda_mma"};
constexpr KernelTemplate kda_wgmma{"ops/delta/gated_delta_rule_prefill/kda_wgmma.cuh", scope,
                                   "kda_wgmma"};
constexpr KernelTemplate state_passing{"ops/delta/gated_delta_rule_prefill/state_passing.cuh",
                                       scope, "state_passing"};

// The second of two segments could only wait for the first.
constexpr int least_segments = 3;

Launch launch_of(Algorithm algorithm, const Config& c, i64 across, i64 items) {
  const KernelTemplate& kda = algorithm == Algorithm::wgmma ? kda_wgmma : kda_mma;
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

// Microseconds for 64 tokens, with that many units to a block.
double block_time(Algorithm algorithm, const Config& c, bool summary, int units) {
  using Times = std::array<std::array<double, 2>, 2>;  // [summary][units - 1]
  constexpr Times wgmma{{{1.65, 3.1}, {1.25, 1.8}}};
  constexpr Times mma{{{3.33, 6.66}, {2.3, 4.6}}};
  constexpr Times kda_on_wgmma{{{2.3, 4.3}, {2.1, 2.45}}};
  constexpr Times kda_on_mma{{{3.1, 4.9}, {2.6, 3.6}}};
  const bool hopper = algorithm == Algorithm::wgmma;
  const Times& times =
      c.gates.per_channel ? (hopper ? kda_on_wgmma : kda_on_mma) : (hopper ? wgmma : mma);
  return times[summary ? 1 : 0][units - 1];
}

// The first segments and the summaries, which run side by side and should end together.
struct FirstLaunches {
  int scan_units, summary_units;
  double first_share;  // A first segment's length, over another's.
  double time;         // Microseconds for each 64 tokens of another.
  bool crowded;        // They do not all run at once.
};

FirstLaunches first_launches_of(Algorithm algorithm, const Problem& problem, const Target& target,
                                int segments) {
  const Config& c = problem.config;
  Config summary = c;
  summary.summary = true;
  const i64 summaries = greater(segments - 2, 1);
  const auto with = [&](bool two_unit_scan, bool two_unit_summaries) {
    const int scan_units = two_unit_scan && can_take_two_units(algorithm, c) ? 2 : 1;
    const int summary_units = two_unit_summaries && can_take_two_units(algorithm, summary) ? 2 : 1;
    const i64 scans = i64{problem.heads} * c.covered_units() / scan_units;
    const i64 blocks = summaries * problem.heads * summary.covered_units() / summary_units;
    const i64 waves = ceil_div<i64>(blocks, target.sm_count);
    const double scan = block_time(algorithm, c, false, scan_units);
    const double wave = block_time(algorithm, c, true, summary_units);
    // First segments that find no room in the last wave would hold everything up.
    const bool room = blocks + scans <= waves * target.sm_count;
    return FirstLaunches{scan_units, summary_units, room ? wave / scan : 0,
                         static_cast<double>(waves) * wave, waves > 1 || !room};
  };
  const auto cost = [&](const FirstLaunches& each) {
    return (each.time + block_time(algorithm, c, false, 1)) / (each.first_share + segments - 1);
  };
  FirstLaunches best = with(false, false);
  for (const FirstLaunches& each : {with(false, true), with(true, true)}) {
    if (cost(each) < cost(best)) best = each;
  }
  return best;
}

// Two units share the solve, but halve the blocks.
int units_of(Algorithm algorithm, const Problem& problem, const Target& target, i64 items) {
  const i64 units = items * problem.heads * problem.config.covered_units();
  return can_take_two_units(algorithm, problem.config) && prefill::exceeds_one_wave(units, target)
             ? 2
             : 1;
}

// Microseconds, if that many even sequences have all the tokens, and share that many segments.
double estimate(Algorithm algorithm, const Problem& problem, const Target& target, int sequences,
                int segments) {
  const int later = greater(segments / sequences - 1, 1);
  const i64 items = i64{sequences} * later;
  const int units = units_of(algorithm, problem, target, items);
  const i64 blocks = items * problem.heads * problem.config.covered_units() / units;
  const double scan = static_cast<double>(ceil_div<i64>(blocks, target.sm_count)) *
                      block_time(algorithm, problem.config, false, units);
  const double chunks = static_cast<double>(problem.params.packing.tokens) / tile_size / sequences;
  if (segments == 1) return chunks * scan;
  const FirstLaunches first = first_launches_of(algorithm, problem, target, segments);
  return chunks / (first.first_share + later) * (first.time + scan) + 13.5 + 1.5 * segments;
}

// The rows of the last launch that decide its time: all, or the long ones if pairs would make those
// end last.
int busy_items(Algorithm algorithm, const Problem& problem, const Target& target,
               const prefill::Split& split) {
  const Packing& packing = problem.params.packing;
  const int later = split.segment_slots - 1;
  const auto longest = static_cast<double>(lesser<i64>(problem.longest, packing.tokens));
  const double segment = later > 0 ? lesser<double>(longest, split.span) : longest;
  // Each sequence costs a few chunks to start and to end.
  const double tokens = static_cast<double>(packing.tokens) - (segment < longest ? segment : 0) +
                        2.5 * tile_size * packing.sequences;
  const double unpaired = tokens * block_time(algorithm, problem.config, false, 1) * problem.heads *
                          problem.config.covered_units() / target.sm_count;
  const bool few = segment * block_time(algorithm, problem.config, false, 2) > 1.15 * unpaired;
  return greater(few ? prefill::even_sequences(problem, target) : packing.sequences, later);
}

// How many segments to cut the tokens into.
int segments_of(Algorithm algorithm, const Problem& problem, const Target& target) {
  if (target.batch_invariant || problem.segments == 1) return 1;
  const auto time = [&](int segments, int sequences = 1) {
    return estimate(algorithm, problem, target, sequences, segments);
  };
  // Each segment but the last adds a state to the workspace.
  const int most = lesser(target.sm_count / greater(problem.heads, 1), 16) + 1;
  int best = 1;
  for (int more = least_segments; more <= most; ++more) {
    // Measured, a second wave of summaries pays only for mma's, which have one unit to a block.
    const bool crowded = algorithm == Algorithm::wgmma &&
                         first_launches_of(algorithm, problem, target, more).crowded;
    if (!crowded && time(more) < time(best)) best = more;
  }
  if (best > 1 && problem.segments > 0) return problem.segments;

  const int even = prefill::even_sequences(problem, target);
  return best >= least_segments * even && time(best, even) < time(1, even) ? best : 1;
}

// A preparer holds a stage for as long as it works, and a second one for part of that time. Eight
// of them, in a block or a cluster, are what the ring and the registers have room for.
void share_out_kda(Config& c, const Target& target, const Tuning& tune) {
  const auto fill_ring = [&](bool clustered) {
    c.clustered = clustered;
    c.preparers = c.panels() <= 2 && !clustered ? 8 : 4;
    c.stages = 16;
    while (c.stages > 2 && c.shared_bytes() > target.shared_bytes) c.stages -= c.cluster_blocks();
  };
  // A cluster sums the channels in another order, and `bulk` can follow from the count of tokens.
  fill_ring(c.bulk && !target.batch_invariant && c.panels() <= 2 &&
            most_cluster_blocks(target) >= 2 && c.covered_units() / c.units % 2 == 0 &&
            tune("clustered", 1) != 0);
  if (c.clustered && c.stages < 12) fill_ring(false);
  c.preparers = clamped(c.stages - 2, 1, c.preparers);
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
    Launch launch = launch_of(algorithm, c, heads * c.covered_units() / c.units, items);
    if (c.clustered) launch.cluster = 2;
    return launch;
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
      tune("first_weight", static_cast<int>(first.first_share * prefill::segment_weight));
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
  const int units =
      units_of(algorithm, problem, target, busy_items(algorithm, problem, target, split));
  Schedule plan = Schedule::of(plan_pass(algorithm, c, units, problem.heads,
                                         later + packing.sequences_to_visit(), target, tune));
  plan.skipped_items = skipped;
  plan.config = static_cast<const prefill::Config&>(c);
  plan.split = split;
  if (c.gates.per_channel) plan.box_tokens = kda_chunk;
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

// Release 0.1.0 cut no KDA call and few calls of several sequences, so programs may give those
// none.
std::optional<Problem> Op::without_workspace(const Problem& problem) {
  const bool optional = problem.config.gates.per_channel || problem.params.packing.sequences > 1;
  if (!optional || problem.longest > 0) return std::nullopt;
  Problem whole = problem;
  whole.segments = 1;
  return whole;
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
        "the decays are not dense, aligned rows of 16-bit elements, so they move one by one");
  }
  if (problem.workspace.data != nullptr && without_workspace(problem) &&
      problem.workspace.bytes < plan(problem, target, {}).workspace_bytes) {
    notes.emplace_back("the workspace is smaller than workspace_bytes, so no sequence is cut");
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
    if (size_of(problem.config.gates.decay) != 2) break;
    problems.push_back(problems[i]);
    problems.back().dense_decays = !problem.dense_decays;
  }
  return problems;
}

}  // namespace plait::delta_prefill
