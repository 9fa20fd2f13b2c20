// Thresholds are from sweeps on an H200 (benchmarks/sweep.py); other architectures inherit them.
#include "ops/attention/sparse_attention/operation.h"

namespace plait::sparse {
namespace {

using attention::Tiling;

constexpr KernelTemplate gather_kernel{"ops/attention/sparse_attention/gather.cuh", "sparse",
                                       "gather"};
constexpr KernelTemplate merge_kernel{"ops/attention/sparse_attention/merge.cuh", "sparse",
                                      "merge"};

constexpr int most_rows = 128;

// For tokens that share no run. A run takes four bytes, and its mask two.
int list_capacity(const Params& p, int tokens) { return round_up(tokens * (p.top_k + 1), 8); }

int shared_bytes(const Config& c, const Params& p, int tokens) {
  return c.fixed_shared_bytes() + 6 * list_capacity(p, tokens);
}

// Sets the plan's part of the Config, and returns the tokens of a tile.
int choose_tile(Config& c, const Problem& problem, const Target& target, const Tuning& tune) {
  const Params& p = problem.params;
  // The longest of packed queries may be another sequence's.
  const int wanted = target.batch_invariant && p.batch.ragged()
                         ? max_tile_tokens
                         : lesser(problem.query_len, max_tile_tokens);
  c.warpgroups = c.wgmma ? tune("warpgroups", wanted * c.group > 64 ? 2 : 1) : 1;
  c.slice = c.wgmma ? 64 : 32;
  // The rings leave room for any one token's list, so that the kernel does not depend on `top_k`.
  constexpr int list_bytes = 6 * round_up(attention::max_top_k + 1, 8);
  c.stages = 4;
  while (c.stages > 1 && c.fixed_shared_bytes() + list_bytes > target.shared_bytes) --c.stages;
  if (shared_bytes(c, p, 1) > target.shared_bytes || (c.wgmma && c.stages < 2)) {
    fail<ValueError>("target has ", target.shared_bytes,
                     " shared_bytes; expected more for sparse_attention at this head_dim");
  }
  int tokens = lesser(tune("tokens", wanted), c.rows() / c.group);
  while (shared_bytes(c, p, tokens) > target.shared_bytes) --tokens;
  return tokens;
}

// Its Config has only what it needs, so that many plans share the kernel.
Config merging_config(const Config& c) {
  Config merging{};
  merging.merging = true;
  merging.output = c.output;
  merging.gate = c.gate;
  merging.value_dim = c.value_dim;
  merging.group = c.group;
  merging.ragged = c.ragged;
  return merging;
}

i64 stats_bytes(int blocks) {
  return i64{blocks} * most_rows * i64{sizeof(attention::SoftmaxStats)};
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm = choose_algorithm(problem.algorithm, target);
  if (target.arch == 0) return {cpu_launch("sliced", tune)};

  const Params& p = problem.params;
  Config c = problem.config;
  c.wgmma = algorithm == Algorithm::hopper;
  c.native_fp8 = c.cache == DType::float8_e4m3fn && target.arch >= 89 && tune("native_fp8", 1) != 0;

  Schedule plan;
  plan.tile_tokens = choose_tile(c, problem, target, tune);
  plan.list_capacity = list_capacity(p, plan.tile_tokens);
  plan.blocks = tune("blocks", target.sm_count);
  const int parts = p.top_k * p.batch.run_length.value / tune("part_keys", 64);
  // Whether a tile would be split follows from the other sequences.
  plan.most_parts = target.batch_invariant ? 1 : clamped(parts, 1, max_parts);

  // With packed tokens these are the most that there can be, and the device finds how many there
  // are.
  const int units = Tiling::of(p.batch, plan.tile_tokens).tiles * p.cache.heads;
  plan.split = Split::of(units, plan.blocks, plan.most_parts);
  i64 slots = i64{units - plan.split.whole} * plan.split.parts.value;
  i64 grid = plan.split.whole + slots;
  if (c.ragged && p.batch.tokens > 0) {  // There are rows to zero even if no sequence has any.
    const i64 most = greater<i64>(i64{units} * plan.most_parts, 1);
    slots = lesser<i64>(plan.blocks, most);
    grid = lesser<i64>(round_up(greater(units, 1), plan.blocks), most);
  }
  plan.algorithm = name_of(algorithm);
  plan.kernel = {gather_kernel, c};
  plan.grid = {grid, 1, 1};
  plan.threads = c.threads();
  plan.shared_bytes = shared_bytes(c, p, plan.tile_tokens);
  plan.dependent = problem.dependent && target.arch >= 90;
  // For the largest tile, so that one size serves every batch.
  plan.workspace_bytes = stats_bytes(plan.blocks) + 4L * plan.blocks * most_rows * c.value_dim;

  const Config merging = merging_config(c);
  const int items = plan.tile_tokens * c.group * c.value_dim / 8;
  // Enough for any number of parts that the device may choose.
  const int fewest =
      c.ragged ? lesser(plan.blocks / greater(units, 1), plan.most_parts) : plan.split.parts.value;
  int blocks_per_part = 1;
  for (int parts = greater(fewest, 2); parts <= (c.ragged ? plan.most_parts : fewest); ++parts) {
    const int blocks = ceil_div(items << merging_lane_bits(parts), parts * merging.threads());
    blocks_per_part = greater(blocks_per_part, blocks);
  }
  plan.merge = {.kernel = {merge_kernel, merging},
                .grid = {blocks_per_part, slots, 1},
                .threads = merging.threads(),
                .shared_bytes = spreading_bytes(blocks_per_part * slots, target),
                .dependent = target.arch >= 90};
  return plan;
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  if (plan.is_empty()) return;
  Params p = problem.params;
  p.tiling = Tiling::of(p.batch, plan.tile_tokens);
  p.kv_heads = Divisor::of(p.cache.heads);
  p.team = Divisor::of(greater(plan.threads / 32 / plan.tile_tokens, 1));
  p.blocks = plan.blocks;
  p.most_parts = plan.most_parts;
  p.split = plan.split;
  p.list_capacity = plan.list_capacity;
  p.stats = reinterpret_cast<attention::SoftmaxStats*>(problem.workspace.data);
  p.parts = reinterpret_cast<float*>(problem.workspace.data + stats_bytes(p.blocks));
  launch(plan, &p, problem.device, stream);
  launch(plan.merge, &p, problem.device, stream);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && problem.config.alignment < 16) {
    notes.emplace_back("the cache's rows are not aligned to 16 bytes, so they move by elements");
  }
  if (target.arch != 0 && target.batch_invariant)
    notes.emplace_back("in the batch-invariant mode, no query's keys are split");
  note_dependent_launch(problem.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems;
  Problem variant = problem;
  const Config& c = problem.config;
  for (const int alignment : {size_of(c.cache), 16}) {
    if ((c.head_dim | c.value_dim) * size_of(c.cache) % alignment != 0) continue;
    variant.config.alignment = alignment;
    for (const int query_len : {1, max_tile_tokens}) {
      variant.query_len = query_len;
      problems.push_back(variant);
    }
  }
  return problems;
}

}  // namespace plait::sparse
