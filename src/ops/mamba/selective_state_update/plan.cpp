// Thresholds are from sweeps on an H100 (benchmarks/sweep.py); other architectures inherit them.
#include "ops/mamba/selective_state_update/operation.h"
#include "ops/mamba/step_plan.h"

namespace plait::ssu {
namespace {

using step::Footprint;

constexpr const char* scope = "ssu";
constexpr std::array<KernelTemplate, 4> templates{{
    {},
    {"ops/mamba/selective_state_update/simple.cuh", scope, "simple"},
    {"ops/mamba/selective_state_update/vertical.cuh", scope, "vertical"},
    {"ops/mamba/selective_state_update/horizontal.cuh", scope, "horizontal"},
}};

const char* name_of(Algorithm algorithm) { return algorithm_names[static_cast<int>(algorithm)]; }

// Why the pipelined algorithms cannot serve the problem, or null if they can.
const char* pipeline_refusal(const Problem& problem, const Target& target) {
  if (target.arch < 90) return "it needs a GPU with bulk copies, sm_90 or later";
  if (problem.config.log > 0 || !problem.config.rounds_plainly())
    return "it takes no log, state_scale or rand_seed";
  if (!problem.config.tied) return "it needs A tied along dstate (stride 0)";
  if (problem.config.alignment < 16) return "it needs state rows aligned to 16 bytes";
  if (!problem.config.dense) return "it needs no gap between a head's state rows";
  return nullptr;
}

// Direct loads win or tie everywhere, except where one latency-bound wave of a 16-bit state waits
// on its threads' address arithmetic. A bulk copy needs almost none.
Algorithm fastest(const Problem& problem, const Target& target) {
  const Config& c = problem.config;
  if (pipeline_refusal(problem, target) != nullptr) return Algorithm::simple;
  const Footprint footprint = footprint_of(c, problem.groups, problem.params, target);
  const bool waits = c.state != DType::float32 && !addresses_are_cheap(c) && !c.early &&
                     problem.params.tokens == 1 &&
                     (footprint == Footprint::small || footprint == Footprint::one_wave);
  return waits ? Algorithm::vertical : Algorithm::simple;
}

// Returns the registers that a thread may have.
int tile_pipeline(Config& c, Algorithm algorithm, Footprint footprint, const Tuning& tune) {
  const bool horizontal = algorithm == Algorithm::horizontal;
  c.skewed = horizontal;
  const int row_lanes =
      greater(ceil_pow2(c.row_bytes()) / (footprint <= Footprint::small ? 64 : 128), 2);
  const int across = c.state == DType::float32 ? lanes_across_row(c, 32) : usual_lanes(c);
  c.lanes = tune("lanes", horizontal ? row_lanes : across);
  c.rows = tune("rows", horizontal ? 1 : rows_per_team(c, 4));
  c.warps = tune("warps", horizontal ? 2 : 4);
  c.tiles = tune("tiles", footprint == Footprint::one_wave && c.tokens == 1 ? 2 : 1);
  c.stages = tune("stages", lesser(c.tiles, 2));
  return horizontal || c.tokens > 1 ? 128 : 64;
}

}  // namespace

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm =
      problem.algorithm == Algorithm::automatic ? fastest(problem, target) : problem.algorithm;
  if (algorithm != Algorithm::simple) {
    if (const char* reason = pipeline_refusal(problem, target)) {
      refuse_algorithm(name_of(algorithm), target, reason, {"simple"});
    }
  }
  if (target.arch == 0) return cpu_launch(name_of(algorithm), tune);

  Config c = problem.config;
  plan_protocol(c, problem.params, target);
  const Footprint footprint = footprint_of(c, problem.groups, problem.params, target);
  step::TilingHints hints = tiling_hints(c, footprint);
  if (algorithm == Algorithm::simple) {
    tile_directly(c, hints, tune);
  } else {
    hints.registers = tile_pipeline(c, algorithm, footprint, tune);
  }
  return launch_of(name_of(algorithm), templates[static_cast<int>(algorithm)], c, problem.groups,
                   problem.params, target, hints, tune);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes = notes_of(problem.config, problem.params, target);
  if (!problem.config.tied) {
    notes.emplace(notes.begin(),
                  "A varies along dstate (Mamba-1), which costs an exp per state element; for "
                  "Mamba-2, expand A with stride 0");
  }
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems = step::traffic_of(problem);
  if (problem.algorithm > Algorithm::simple) {
    std::erase_if(problems, [&](const Problem& each) { return pipeline_refusal(each, target); });
  }
  return problems;
}

}  // namespace plait::ssu
