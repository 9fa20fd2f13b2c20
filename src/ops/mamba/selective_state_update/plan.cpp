// The figures behind each choice are in docs/performance.md. They are from an H100; other
// architectures inherit them.
#include "core/checks.h"
#include "ops/mamba/selective_state_update/operation.h"

namespace plait::ssu {
namespace {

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
  if (!problem.config.tied) return "it needs A tied along dstate (stride 0)";
  if (problem.config.alignment < 16) return "it needs state rows aligned to 16 bytes";
  if (!problem.config.dense) return "it needs no gap between a head's state rows";
  return nullptr;
}

int token_capacity(const Problem& problem) {
  const int tokens = problem.params.tokens;
  return tokens == 1 ? 1 : greater(ceil_pow2(tokens), 4);
}

// The most lanes, up to `most`, that share a row's chunks evenly; or nearly so, if few do.
int lanes_across_row(const Config& c, int most) {
  const int chunks = ceil_div(c.row_bytes(), 16);
  const int even = lesser(chunks & -chunks, most);
  return even >= 4 ? even : lesser(ceil_pow2(chunks), most);
}

// The lanes set the order of a row's sum. Every tiling that `auto` picks has these, whatever the
// batch, so a sequence's bits do not depend on its batch.
int usual_lanes(const Config& c) { return lanes_across_row(c, c.dstate < 256 ? 16 : 32); }

// About `chunks` chunks for each lane, in a tile that divides the head if a near size does.
int rows_per_team(const Config& c, int chunks) {
  const int wanted = clamped(chunks / c.chunks_per_lane(), 1, greater(16 / c.teams(), 1));
  for (int rows = wanted; rows * 2 >= wanted; --rows) {
    if (c.head_dim % (rows * c.teams()) == 0) return rows;
  }
  return lesser(wanted, ceil_div(c.head_dim, c.teams()));
}

// How much of the GPU the batch's states take up.
enum class Load {
  tiny,      // Latency is everything.
  small,     // Likewise, and with dependent launch the next kernel's states fit beside these.
  moderate,  // One wave of ordinary blocks.
  one_wave,  // Fits on chip only in fat blocks. That spares a second round of latencies.
  large,
};

// Planning sees the batch only through this, so a few batches stand for all of them in `traffic`.
Load load_of(const Problem& problem, const Target& target) {
  const Config& c = problem.config;
  const i64 rows = i64{problem.groups} * c.heads_per_group * c.head_dim;
  const i64 batch = lesser<i64>(ceil_pow2<i64>(problem.params.batch), 1 << 24);
  const i64 kib_per_sm = batch * rows * c.row_bytes() / target.sm_count / 1024;
  if (kib_per_sm < 8) return Load::tiny;
  if (kib_per_sm < 32) return Load::small;
  if (kib_per_sm < 64) return Load::moderate;
  return kib_per_sm < 128 ? Load::one_wave : Load::large;
}

// Otherwise finding a tile's head takes each thread a division.
bool addresses_are_cheap(const Config& c) { return ceil_pow2(c.head_dim) == c.head_dim; }

// Direct loads win or tie everywhere, except where one latency-bound wave of a 16-bit state waits
// on its threads' address arithmetic. A bulk copy needs almost none.
Algorithm fastest(const Problem& problem, const Target& target) {
  const Config& c = problem.config;
  if (pipeline_refusal(problem, target) != nullptr) return Algorithm::simple;
  const Load load = load_of(problem, target);
  const bool waits = c.state != DType::float32 && !addresses_are_cheap(c) && !c.early &&
                     problem.params.tokens == 1 && (load == Load::small || load == Load::one_wave);
  return waits ? Algorithm::vertical : Algorithm::simple;
}

// Returns the registers that a thread may have.
int tile_simple(Config& c, Load load, const Tuning& tune) {
  c.lanes = tune("lanes", usual_lanes(c));
  const bool plain_step = c.tokens == 1 && c.tied;
  int chunks = size_of(c.state);  // 16 elements
  if (plain_step && load == Load::moderate) chunks = 4;
  if (plain_step && load == Load::one_wave) chunks = 8;
  int warps = 4;
  if (plain_step && load == Load::large && chunks < 4) {
    // Thin threads stream best, if their addresses are cheap.
    if (addresses_are_cheap(c)) {
      warps = 8;
    } else {
      chunks = 4;
    }
  }
  c.rows = tune("rows", rows_per_team(c, chunks));
  c.warps = tune("warps", c.rows == 8 ? 2 : warps);
  c.tiles = 1;
  const bool lean = c.tied && !c.tree && c.alignment == 16 && c.chunks_per_lane() <= 4;
  return lean ? 64 : 128;
}

int tile_pipeline(Config& c, Algorithm algorithm, Load load, const Tuning& tune) {
  const bool horizontal = algorithm == Algorithm::horizontal;
  c.skewed = horizontal;
  const int walkers = greater(ceil_pow2(c.row_bytes()) / (load <= Load::small ? 64 : 128), 2);
  const int across = c.state == DType::float32 ? lanes_across_row(c, 32) : usual_lanes(c);
  c.lanes = tune("lanes", horizontal ? walkers : across);
  c.rows = tune("rows", horizontal ? 1 : rows_per_team(c, 4));
  c.warps = tune("warps", horizontal ? 2 : 4);
  c.tiles = tune("tiles", load == Load::one_wave && c.tokens == 1 ? 2 : 1);
  c.stages = tune("stages", lesser(c.tiles, 2));
  return horizontal || c.tokens > 1 ? 128 : 64;
}

}  // namespace

Launch Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm =
      problem.algorithm == Algorithm::automatic ? fastest(problem, target) : problem.algorithm;
  if (algorithm != Algorithm::simple) {
    if (const char* reason = pipeline_refusal(problem, target)) {
      fail<ValueError>("algorithm '", name_of(algorithm), "' cannot serve this call on ",
                       target.name(), ": ", reason, "; 'auto' and 'simple' can");
    }
  }
  if (target.arch == 0) return cpu_launch(name_of(algorithm), tune);

  Config c = problem.config;
  const bool dependent = problem.params.dependent && target.arch >= 90;
  c.early = c.early && dependent;
  c.tokens = token_capacity(problem);
  const Load load = load_of(problem, target);
  const int registers = algorithm == Algorithm::simple ? tile_simple(c, load, tune)
                                                       : tile_pipeline(c, algorithm, load, tune);
  while (c.shared_bytes() > target.shared_bytes && c.warps > 1) c.warps /= 2;
  c.resident = clamped(65536 / (tune("registers", registers) * c.threads()), 1, 16);
  // A tile that fills the registers leaves none for the operands' addresses once it is requested.
  const bool state_first = c.rows < 8;
  c.state_first = !c.early && tune("state_first", state_first ? 1 : 0) != 0;
  // Released too soon, many small kernels pile up on a few multiprocessors.
  const bool release_first = c.early && load > (c.tokens == 1 ? Load::tiny : Load::small);
  c.release_first = tune("release_first", release_first ? 1 : 0) != 0;

  return {.algorithm = name_of(algorithm),
          .kernel = {templates[static_cast<int>(algorithm)], c},
          .grid = grid_of(i64{c.group_blocks()} * problem.groups,
                          problem.params.packing.sequences_to_visit()),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes(),
          .dependent = dependent};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  const Config& c = problem.config;
  if (!c.tied) {
    notes.emplace_back(
        "A varies along dstate (Mamba-1), which costs an exp per state element; for Mamba-2, "
        "expand "
        "A with stride 0");
  }
  if (target.arch != 0 && c.alignment < 16) {
    notes.push_back(concat("state rows are aligned to ", c.alignment,
                           " bytes only, so they move in pieces of that size, not of 16"));
  }
  note_dependent_launch(problem.params.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems;
  Problem variant = problem;
  const int row = problem.config.row_bytes();
  for (int alignment = size_of(problem.config.state); alignment <= 16; alignment *= 2) {
    variant.config.alignment = lesser(alignment, row & -row);
    const bool forced_pipeline = problem.algorithm > Algorithm::simple;
    if (forced_pipeline && pipeline_refusal(variant, target) != nullptr) continue;
    for (int tokens = 1; tokens <= max_tokens; tokens *= 2) {
      variant.params.tokens = tokens;
      for (i64 batch = 1; batch <= max_batch; batch *= 2) {
        variant.params.batch = static_cast<int>(batch);
        problems.push_back(variant);
      }
    }
  }
  return problems;
}

}  // namespace plait::ssu
