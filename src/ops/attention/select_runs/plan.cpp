// Thresholds are from sweeps on an H200 (benchmarks/sweep.py); other architectures inherit them.
#include "ops/attention/select_runs/operation.h"

namespace plait::selection {
namespace {

using attention::Tiling;

constexpr KernelTemplate score_kernel{"ops/attention/select_runs/score.cuh", "selection", "score"};
constexpr KernelTemplate pick_kernel{"ops/attention/select_runs/pick.cuh", "selection", "pick"};

// The runs that a row of the page table covers, in whole steps of a warp.
int score_stride(const Params& p) {
  return round_up(greater(p.batch.complete_runs(p.batch.capacity), 1), warp_runs);
}

// Few tokens are bound by latency, so each gets a large block. Of many, each gets the least that
// holds its scores.
int picking_warps(const Params& p, const Target& target) {
  const int holding = ceil_pow2(ceil_div(score_stride(p), 32 * held_scores));
  const i64 tokens = p.batch.all_tokens();
  if (tokens <= target.sm_count) return clamped(holding, 16, 32);
  return tokens <= 2L * target.sm_count ? 16 : clamped(holding, 2, 8);
}

// The tiles of the chunk that starts at `chunk.begin`, and where it ends.
void size_chunk(Tiling& chunk, const Params& p, int chunk_tokens) {
  const Tiling all = Tiling::of(p.batch, chunk.tokens.value);
  if (p.batch.ragged()) {
    chunk.end = lesser(chunk.begin + chunk_tokens, all.end);
    chunk.tiles = chunk.most_packed(p.batch);
  } else if (chunk_tokens < all.end) {
    chunk.tiles = lesser(chunk_tokens / chunk.tokens.value, all.tiles - chunk.first_tile);
    const int next = chunk.first_tile + chunk.tiles;
    chunk.end = chunk.per_sequence.quotient(next) * p.batch.tokens +
                chunk.per_sequence.remainder(next) * chunk.tokens.value;
  }
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  if (target.arch == 0) return {cpu_launch("portable", tune)};
  const Params& p = problem.params;
  Config c = problem.config;
  c.native_fp8 = c.dtype == DType::float8_e4m3fn && target.arch >= 89 && tune("native_fp8", 1) != 0;
  c.warps = tune("warps", problem.query_len > 8 ? 8 : 4);
  c.streaming = problem.query_len <= 8;

  Schedule plan;
  const i64 row_bytes = 4L * score_stride(p);
  const i64 most_rows = greater<i64>(i64{tune("scores_kib", 128 << 10)} * 1024 / row_bytes, 1);
  plan.chunk_tokens = static_cast<int>(clamped<i64>(p.batch.all_tokens(), 1, most_rows));
  plan.workspace_bytes = plan.chunk_tokens * row_bytes;
  const int room = target.shared_bytes / c.blocks_per_sm() - 1024;
  const int fitting = greater(greater(room, target.shared_bytes / 3) / c.token_bytes(), 1);
  plan.tile_tokens = std::min({tune("tokens", 64), fitting < 8 ? fitting : fitting / 8 * 8,
                               problem.query_len, plan.chunk_tokens});

  Tiling first = Tiling::of(p.batch, plan.tile_tokens);
  size_chunk(first, p, plan.chunk_tokens);
  const int tiles = p.batch.all_tokens() > 0 ? greater(first.tiles, 1) : 0;
  // The tiles of a sequence's first queries end early, so others must be left to take their place.
  const int waves = tune("waves", 2L * problem.query_len > p.batch.capacity ? 2 : 1);
  const i64 expected =
      i64{p.batch.packing.sequences} * ceil_div(problem.query_len, plan.tile_tokens);
  const int likely_tiles = static_cast<int>(clamped<i64>(expected, 1, greater(tiles, 1)));
  const int splits = clamped(waves * c.blocks_per_sm() * target.sm_count / likely_tiles, 1,
                             ceil_div(score_stride(p), c.warps * warp_runs));
  plan.algorithm = "portable";
  plan.kernel = {score_kernel, c};
  plan.grid = grid_of(splits, tiles);
  plan.threads = c.threads();
  plan.shared_bytes = plan.tile_tokens * c.token_bytes();
  plan.dependent = problem.dependent && target.arch >= 90;

  Config picking{};
  picking.warps = tune("pick_warps", picking_warps(p, target));
  plan.pick = {.kernel = {pick_kernel, picking},
               .threads = picking.threads(),
               .shared_bytes = greater(picking.picking_bytes(p.top_k),
                                       spreading_bytes(plan.chunk_tokens, target)),
               .dependent = target.arch >= 90};
  return plan;
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  Params p = problem.params;
  p.scores = reinterpret_cast<float*>(problem.workspace.data);
  p.score_stride = score_stride(p);
  Tiling& chunk = p.tiling = Tiling::of(p.batch, plan.tile_tokens);
  p.sequence_tokens = Divisor::of(greater(p.batch.tokens, 1));
  Launch score = plan;
  Launch pick = plan.pick;
  while (chunk.begin < p.batch.all_tokens()) {
    size_chunk(chunk, p, plan.chunk_tokens);
    score.grid = grid_of(plan.grid[0], greater(chunk.tiles, 1));
    pick.grid = {chunk.end - chunk.begin, 1, 1};
    launch(score, &p, problem.device, stream);
    launch(pick, &p, problem.device, stream);
    score.dependent = pick.dependent;
    chunk.begin = chunk.end;
    chunk.first_tile += chunk.tiles;
  }
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && problem.config.alignment < 16) {
    notes.emplace_back("the cache's rows are not aligned to 16 bytes, so they move by elements");
  }
  note_dependent_launch(problem.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems;
  Problem variant = problem;
  attention::RunBatch& batch = variant.params.batch;
  batch.packing = {{}, 0, 1};
  for (const int alignment : {size_of(problem.config.dtype), 16}) {
    if (problem.config.head_dim * size_of(problem.config.dtype) % alignment != 0) continue;
    variant.config.alignment = alignment;
    for (const int tokens : {1, 8 * target.sm_count}) {
      for (const int runs : {warp_runs, 4096, 1 << 16}) {
        variant.query_len = batch.tokens = tokens;
        batch.capacity = runs * batch.run_length.value;
        problems.push_back(variant);
      }
    }
  }
  return problems;
}

}  // namespace plait::selection
