#include "ops/common/layer/plan.h"

namespace plait::layer {

using step::Footprint;

namespace {

void enlarge_blocks_with_log(const step::Config& c, Footprint footprint, step::TilingHints& hints) {
  if (c.state == DType::float32) {
    if (footprint >= Footprint::moderate) hints.chunks = 16;
    hints.tiles = footprint >= Footprint::one_wave ? 2 : 1;
    return;
  }
  hints.tiles = footprint >= Footprint::moderate ? 2 : 1;
  if (footprint == Footprint::one_wave && !c.per_channel_log) hints.warps = 8;
  if (footprint == Footprint::streaming && !c.per_channel_log) hints.tiles = 4;
}

// Every block convolves its group's B and C anew, so blocks are larger than the step's own.
void enlarge_blocks(const step::Config& c, Footprint footprint, step::TilingHints& hints) {
  if (c.log > 0) return enlarge_blocks_with_log(c, footprint, hints);
  hints.chunks =
      c.tokens == 1 && c.rounds_plainly() && footprint > Footprint::tiny ? 4 : size_of(c.state);
  hints.operands_first = c.tokens == 1 && footprint >= Footprint::one_wave;
  hints.warps = 8;
}

// From the step's own tiling, with larger blocks if there would be too many.
bool tile_cluster_with_log(step::Config& c, int least_warps, int blocks,
                           const step::TilingHints& hints, const Tuning& tune) {
  tile_directly(c, hints, tune);
  c.warps = greater(c.warps, least_warps);
  if (c.group_blocks() > blocks) c.rows = tune("rows", rows_per_team(c, hints.most_chunks));
  if (c.group_blocks() > blocks && c.group_tiles() > 16 * blocks) c.tiles = greater(c.tiles, 2);
  c.warps = greater(c.warps, ceil_div(c.group_tiles(), blocks * c.tiles));
  return c.warps <= 8;
}

}  // namespace

bool tile_cluster(step::Config& c, const LayerConfig& layer, Footprint footprint,
                  step::TilingHints& hints, const Target& target, const Tuning& tune) {
  enlarge_blocks(c, footprint, hints);
  if (c.state == DType::float32) hints.release_late_up_to = Footprint::small;
  const int norm_warps = ceil_div(layer.norm.lanes, 32);
  const int blocks = tune("blocks", greater(most_cluster_blocks(target), 1));
  if (c.log > 0) return tile_cluster_with_log(c, norm_warps, blocks, hints, tune);
  const int least_warps = greater(norm_warps, footprint <= Footprint::small ? 4 : 8);
  c.lanes = tune("lanes", hints.lanes);
  c.tiles = 1;
  for (int chunks = hints.chunks; chunks <= hints.most_chunks; chunks *= 2) {
    c.rows = tune("rows", step::rows_per_team(c, chunks));
    c.warps = greater(ceil_div(c.group_tiles(), blocks), least_warps);
    if (c.warps <= 16) break;
  }
  const bool few_registers = c.rows * c.chunks_per_lane() <= 4 && c.tokens == 1;
  if (!few_registers) hints.registers = greater(hints.registers, 128);
  return few_registers;
}

void tile_split(step::Config& c, Footprint footprint, step::TilingHints& hints,
                const Tuning& tune) {
  enlarge_blocks(c, footprint, hints);
  // The finish reads its inputs before its wait, so it may start only after the step's own.
  hints.release_late_up_to = Footprint::streaming;
  tile_directly(c, hints, tune);
}

const char* cluster_refusal(const Config& c, int shared_bytes, const Target& target) {
  if (most_cluster_blocks(target) == 0) return "it needs a GPU with clusters, sm_90 or later";
  if (!c.finishes_by_group()) return "it needs norm groups that lie within the groups of heads";
  if (c.per_channel_log && c.heads_per_group > 1 && c.head_tiles() % c.block_tiles() != 0)
    return "with a log of decays per channel, each of its blocks must lie within one head";
  if (c.warps > 16 || shared_bytes > target.shared_bytes ||
      c.group_blocks() > most_cluster_blocks(target))
    return "a group of heads does not fit in the blocks of one cluster";
  return nullptr;
}

Launch plan_finish(Config c, int groups, const step::Routing& p, const Target& target) {
  static constexpr KernelTemplate finish{"ops/common/layer/finish.cuh", "layer", "finish"};
  // Nothing else of the step's tiling matters here, so few kernels serve every batch.
  c.alignment = c.lanes = c.rows = c.tiles = c.philox_rounds = 0;
  c.l2_prefetch = c.early = c.state_first = c.release_first = c.transposed = c.dense = false;
  c.resident = 1;
  const int teams = c.tokens * (c.part_rows() / c.norm.size);
  const int lanes = c.norm.lanes;
  c.warps = ceil_div(greater(lanes * clamped(teams, 1, 512 / lanes), 128), 32);
  return {.algorithm = "split",
          .kernel = {finish, c},
          .grid = grid_of(i64{groups} * c.group_rows() / c.part_rows(), p.batch),
          .threads = c.threads(),
          .shared_bytes = 4 * c.warps,
          .dependent = target.arch >= 90};
}

}  // namespace plait::layer
