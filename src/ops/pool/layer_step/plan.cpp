// The tiling of a step with a log. Its thresholds are from an H100; other cards inherit them.
#include "ops/pool/layer_step/operation.h"

namespace plait::pool::step {
namespace {

constexpr KernelTemplate logged{"ops/pool/layer_step/logged.cuh", "pool::step", "logged"};
constexpr KernelTemplate finish{"ops/pool/layer_step/finish.cuh", "pool::step", "finish"};
constexpr int most_block_heads = 16;

// Whether the GPU has room for all the batch's blocks at once, so that only their latency counts.
bool is_one_wave(const Config& c, const Params& p, const Target& target) {
  const i64 bytes = ceil_pow2<i64>(p.packing.sequences) * p.groups * c.group_rows() * c.row_bytes();
  return !target.batch_invariant && bytes <= i64{target.sm_count} * target.shared_bytes * 9 / 16;
}

// The KiB of state that a block should have. Its work on the log is the same however few rows it
// has, but a multiprocessor needs several blocks, so that some load while others compute.
int wanted_kib(const Config& c) {
  return 16 * (c.per_channel ? size_of(c.state) : lesser(size_of(c.state), 2));
}

// The blocks that share a norm group, or 0 if a block's rows straddle two.
int blocks_of_norm(const Config& c) {
  const int heads = c.norm.size / c.head_dim;
  if (!c.norm.normed) return 1;
  if (c.norm.size % c.head_dim != 0) return 0;
  if (c.head_parts == 1 && c.block_heads % heads == 0) return 1;
  return heads % c.block_heads == 0 ? heads / c.block_heads * c.head_parts : 0;
}

// Calls `visit()` with each way to cut a group into equal blocks, smallest first, while it is true.
template <class Visit>
void for_cuts(Config& c, Visit visit) {
  c.block_heads = 1;
  for (c.head_parts = c.planes ? 1 : c.head_tiles(); c.head_parts > 1; --c.head_parts) {
    if (c.head_tiles() % c.head_parts == 0 && !visit()) return;
  }
  const int most = c.per_channel ? 1 : lesser(c.heads_per_group, most_block_heads);
  for (; c.block_heads <= most; ++c.block_heads) {
    if (c.heads_per_group % c.block_heads == 0 && !visit()) return;
  }
}

// The block that is nearest to `wanted` bytes, or the next of up to `most` whose norm group fits a
// `cluster`. Returns whether any fits in shared memory.
bool cut_group(Config& c, int wanted, int most, int cluster, const Target& target) {
  Config best = c;
  best.block_heads = 0;
  const auto bytes = [](const Config& cut) { return i64{cut.block_rows()} * cut.row_bytes(); };
  const auto normed = [&](const Config& cut) {
    return blocks_of_norm(cut) > 0 && blocks_of_norm(cut) <= cluster;
  };
  c.norm_blocks = cluster;  // The most that it can be.
  for_cuts(c, [&] {
    if (c.shared_bytes() > target.shared_bytes) return false;
    const bool nearer = best.block_heads == 0 || bytes(c) * bytes(best) < i64{wanted} * wanted;
    if (nearer || (!normed(best) && normed(c) && bytes(c) <= most)) best = c;
    return true;
  });
  c = best;
  return c.block_heads > 0;
}

void share_out(Config& c, bool one_wave, const Target& target, const Tuning& tune) {
  const int warps = one_wave ? 8 : clamped(round_up(c.block_tiles() / 2, 2), 4, 8);
  c.warps = greater(tune("warps", warps), c.gate_warps());
  c.conv_channels = tune("channels", 2 * c.dstate + c.block_rows() > 2 * c.threads() ? 4 : 2);
  if (!c.aligned) c.conv_channels = 1;
  const bool lean =
      c.tokens <= 4 && c.columns() <= 128 && c.width() <= 4 && c.input != DType::float32;
  const int by_memory = (target.shared_bytes + 1024) / (c.shared_bytes() + 1024);
  const int by_registers = 65536 / (tune("registers", lean ? 64 : 128) * c.threads());
  c.resident = clamped(lesser(by_memory, by_registers), 1, 16);
  c.bulk = tune("bulk", 1) != 0 && target.arch >= 90 && c.dense && c.alignment == 16 &&
           c.columns() == c.dstate;
}

Launch plan_finish(const Config& planned, const Params& p, const Target& target) {
  // Nothing else of the step matters here, so few kernels serve every batch.
  Config c{};
  c.input = planned.input;
  c.heads_per_group = planned.heads_per_group;
  c.head_dim = planned.head_dim;
  c.norm = planned.norm;
  c.norm.lanes = greater(c.norm.lanes_for(norm::usual_chunks), 32);
  c.warps = c.norm.lanes / 32;
  c.resident = 1;
  return {.algorithm = "split",
          .kernel = {finish, c},
          .grid = grid_of(i64{p.groups} * c.heads_per_group * c.head_dim / c.norm.size * p.most,
                          p.packing.sequences),
          .threads = c.threads(),
          .shared_bytes = 4 * c.warps,
          .dependent = target.arch >= 90};
}

}  // namespace

layer::Schedule plan_logged(const Logged& call, layer::Algorithm algorithm, const Target& target,
                            const Tuning& tune) {
  const bool forced = algorithm == layer::Algorithm::cluster;
  if (target.arch == 0 && forced) refuse_algorithm("cluster", target, "it needs a GPU", {"split"});
  if (target.arch == 0) return {cpu_launch("split", tune), {}};

  const Params& p = call.params;
  Config c = call.config;
  c.tokens = p.most <= 1 ? 1 : greater(ceil_pow2(p.most), 4);
  // Large clusters, and the large blocks that they need, save a launch but fill the GPU badly.
  const bool one_wave = is_one_wave(c, p, target);
  const bool one_launch = one_wave || forced;
  const int largest = clamped(most_cluster_blocks(target), 1, one_launch ? 8 : 4);
  const int cluster = algorithm == layer::Algorithm::split ? 0 : largest;
  const int wanted = tune("kib", wanted_kib(c)) << 10;
  const int most = forced ? target.shared_bytes : tune("most_kib", one_wave ? 80 : 0) << 10;
  if (!cut_group(c, wanted, most, cluster, target)) {
    fail<ValueError>("pool has heads of ", c.head_dim, " x ", c.dstate, " with steps of ", p.most,
                     " tokens, which do not fit the shared memory of ", target.name(),
                     "; expected fewer tokens or another state_format");
  }
  c.norm_blocks = blocks_of_norm(c) <= cluster ? blocks_of_norm(c) : 0;
  if (forced && c.norm_blocks == 0)
    refuse_algorithm("cluster", target, "a norm group does not fit in the blocks of one",
                     {"split"});
  share_out(c, one_wave, target, tune);

  layer::Schedule plan{};
  if (c.norm_blocks == 0) plan.finish = plan_finish(c, p, target);
  c.norm.aligned = false;  // Only the second launch reads it.
  plan.algorithm = c.norm_blocks == 0 ? "split" : "cluster";
  plan.kernel = {logged, c};
  plan.grid = grid_of(i64{c.group_blocks()} * p.groups, visited_sequences(p));
  plan.threads = c.threads();
  plan.shared_bytes = c.shared_bytes();
  plan.dependent = p.dependent && target.arch >= 90;
  plan.cluster = c.norm_blocks > 1 ? c.norm_blocks : 0;
  return plan;
}

std::vector<std::string> notes_of(const Logged& call, const Target& target) {
  const Config& c = call.config;
  std::vector<std::string> notes;
  if (target.arch != 0 && c.alignment < 16) {
    notes.push_back(concat("state rows are aligned to ", c.alignment,
                           " bytes only, so they move in pieces of that size, not of 16"));
  }
  if (target.arch != 0 && !c.aligned) {
    notes.emplace_back(
        "the inputs, the weights and out are not all dense runs of four aligned elements, so they "
        "move one by one");
  }
  if (target.arch == 0 && c.max_tokens == 1)
    notes.emplace_back("on the CPU a log makes a step of one token slower; it pays with drafts");
  note_dependent_launch(call.params.dependent, target, notes);
  return notes;
}

std::vector<Logged> traffic_of(const Logged& call) {
  std::vector<Logged> calls;
  Logged variant = call;
  for (const int alignment : {0, 1, 2}) {
    variant.config.aligned = call.can_align && alignment > 0;
    variant.config.norm.aligned =
        alignment > 1 && call.config.norm.size % call.config.norm.chunk() == 0;
    for (int tokens = 1; tokens < 2 * call.config.max_tokens; tokens *= 2) {
      variant.params.most = lesser(tokens, call.config.max_tokens);
      for (i64 batch = 1; batch <= max_batch; batch *= 2) {
        variant.params.packing.sequences = static_cast<int>(batch);
        calls.push_back(variant);
      }
    }
  }
  return calls;
}

}  // namespace plait::pool::step
