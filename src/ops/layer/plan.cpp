#include "ops/layer/plan.h"

#include <algorithm>

namespace plait::layer {

void tile_cluster(step::Config& c, const LayerConfig& layer, const step::Appetite& appetite,
                  const Tuning& tune) {
  const int blocks = tune("blocks", 8);
  c.lanes = tune("lanes", appetite.lanes);
  c.tiles = 1;
  for (int chunks = size_of(c.state); chunks <= appetite.most_chunks; chunks *= 2) {
    c.rows = tune("rows", step::rows_per_team(c, chunks));
    c.warps = std::max({ceil_div(c.group_tiles(), blocks), ceil_div(layer.norm.lanes, 32), 4});
    if (c.warps <= 8) break;
  }
}

const char* cluster_refusal(const Config& c, int shared_bytes, const Target& target) {
  if (target.arch < 90) return "it needs a GPU with clusters, sm_90 or later";
  if (!c.finishes_by_group()) return "it needs norm groups that lie within the groups of heads";
  if (c.warps > 16 || shared_bytes > target.shared_bytes)
    return "a group of heads does not fit in eight blocks";
  return nullptr;
}

Launch plan_finish(Config c, int groups, const step::Routing& p, const Target& target) {
  static constexpr KernelTemplate finish{"ops/layer/finish.cuh", "layer", "finish"};
  // Released after the step's own wait, it starts once all earlier work is done.
  c.early = !c.release_first;
  // Nothing else of the step's tiling matters here, so few kernels serve every batch.
  c.alignment = c.lanes = c.rows = c.tiles = 0;
  c.state_first = c.release_first = c.transposed = c.dense = false;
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
