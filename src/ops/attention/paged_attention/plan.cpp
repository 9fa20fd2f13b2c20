// Thresholds are from sweeps on an H100 (benchmarks/sweep.py); other architectures inherit them.
#include <limits>

#include "ops/attention/paged_attention/cpu_slice.h"
#include "ops/attention/paged_attention/operation.h"

namespace plait::attention {
namespace {

constexpr KernelTemplate stream{"ops/attention/paged_attention/stream.cuh", "attention", "stream"};
constexpr KernelTemplate prefill{"ops/attention/paged_attention/prefill.cuh", "attention",
                                 "prefill"};
constexpr KernelTemplate merge_kernel{"ops/attention/paged_attention/merge.cuh", "attention",
                                      "merge"};

// Why TMA cannot move the cache, or null if it can.
const char* bulk_refusal(const Problem& problem) {
  if (problem.params.cache.page_size.value % granule != 0) return "its pages hold one token";
  if (problem.config.row_bytes() % 64 != 0) return "its rows are not a multiple of 64 bytes";
  return problem.mappable ? nullptr : "its strides are not positive multiples of 16 bytes";
}

// Likewise for the prefill kernel.
const char* prefill_refusal(const Problem& problem) {
  if (problem.config.head_dim % 64 != 0) return "head_dim is not a multiple of 64";
  if (!problem.params.aligned) return "the rows of q or out are not aligned to 8 elements";
  return bulk_refusal(problem) != nullptr ? "TMA cannot move the cache" : nullptr;
}

// Planning sees the query length only through this, so a few lengths stand for all in `traffic`.
int rows_wanted(const Problem& problem, const Target& target) {
  // The longest of packed queries may be another sequence's.
  if (target.batch_invariant && problem.config.ragged) return 256;
  return ceil_pow2(clamped(problem.query_len * problem.config.group, 8, 256));
}

// Likewise the batch, by how many parts its tiles are likely to be split into.
enum class Batching { few, some, many };

Batching batching_of(const Problem& problem, const Target& target) {
  if (target.batch_invariant) return Batching::few;
  const i64 sequences = problem.params.batch.packing.sequences;
  if (4 * sequences >= 3L * target.sm_count) return Batching::many;
  return 10 * sequences >= target.sm_count ? Batching::some : Batching::few;
}

bool suits_warpgroups(const Config& c, int rows, const Tuning& tune) {
  // Long rows leave no room to widen them in.
  if (c.head_dim % 64 != 0 || (c.head_dim > 128 && c.cache_size() == 1)) return false;
  // wgmma takes one head at a time, and rows of only 64 bytes read slowly like that.
  const bool enough = rows >= (c.row_bytes() < 128 || c.head_dim > 128 ? 128 : 64);
  return tune("warpgroups", enough ? 1 : 0) != 0;
}

// A lane can keep 128 outputs.
int most_warp_rows(const Config& c) { return c.padded_dim() <= 128 ? 32 : 16; }

void tile_for_warpgroups(Config& c, int rows) {
  c.heads = 1;
  c.rows = 16;
  c.warps = 8;
  c.producers = 4;
  c.row_warps = rows <= 64 ? 4 : 8;
  c.slice = 64;
}

void tile_for_warps(Config& c, int rows, int kv_heads, Batching batching, bool hopper,
                    const Tuning& tune) {
  c.rows = tune("rows", lesser(rows, most_warp_rows(c)));
  // Four warps cannot keep well ahead of memory with many rows, or with so few bytes to a key.
  const bool short_rows = c.bulk && c.row_bytes() == 64;
  c.warps = tune("warps", hopper && (rows > 16 || short_rows) ? 8 : 4);
  c.producers = tune("producers", c.bulk && rows <= 16 ? 2 : 4);
  c.row_warps = clamped(rows / c.rows, 1, c.warps);
  c.shared_queries =
      tune("shared_queries", greater(c.rows, 16) * c.padded_dim() > 16 * 128 ? 1 : 0) != 0;

  // Where a token's heads lie side by side, reading several at once keeps memory's bursts long. But
  // it makes each part that much larger.
  int burst = (batching == Batching::some || short_rows) && rows <= 16 ? 256 : 128;
  if (batching == Batching::many) burst = hopper ? 512 : 256;
  const int wanted = tune("heads", ceil_pow2(ceil_div(burst, c.row_bytes())));
  c.heads = std::min({wanted, kv_heads & -kv_heads, c.warps / c.row_warps});
  c.slice =
      tune("slice", c.heads * c.row_bytes() <= greater(burst, 256) || c.row_warps > 2 ? 32 : 16);
}

void fit_ring(Config& c, Batching batching, const Target& target, const Tuning& tune) {
  const int least = c.wideners() > 0 ? 4 : greater(c.producer_groups(), c.warps / c.least_team());
  const auto fits = [&] { return c.shared_bytes() <= target.shared_bytes; };
  c.columns = lesser(c.padded_dim(), tune("columns", c.rows == 8 ? 256 : 128));
  c.stages = least;
  if (!fits() && !c.warpgroups) c.slice = granule;
  while (!fits() && c.columns > 32) c.columns = round_up(c.columns / 2, 16);
  const int wanted = tune("ring_kib", 128) * 1024 / c.stage_bytes();
  c.stages = clamped(wanted / least * least, least, 64);
  while (!fits() && c.stages > least) c.stages -= least;
  // Short streams gain from short queues, and long ones from a deep reserve.
  int flight = batching == Batching::many && c.warps == 4 ? 128 : 64;
  if (batching == Batching::few && c.wideners() > 0) flight = 32;
  flight = tune("flight_kib", flight);
  c.in_flight = round_up(ceil_div(flight * 1024, c.stage_bytes()), c.producer_groups());
}

// As long as a consumer's registers, and two stages in shared memory, allow.
int prefill_slice(const Config& c) {
  const bool three_warpgroups = c.warps == 12;
  if (c.head_dim == 64) return three_warpgroups && c.wideners() > 0 ? 96 : 128;
  if (c.head_dim == 128) return three_warpgroups ? 80 : 128;
  return c.head_dim == 192 ? 96 : 80;
}

void tile_for_prefill(Config& c, const Problem& problem, const Target& target, const Tuning& tune) {
  c.prefill = c.warpgroups = c.equal_parts = true;
  c.heads = 1;
  c.rows = 16;
  // A third warpgroup hides more of the softmax, which bounds short heads. At 128 channels that
  // outweighs its shorter slices and coarser tiles only for a query of two rounds of them.
  const bool very_long =
      i64{problem.query_len} * c.group * problem.params.cache.heads >= 2L * 192 * target.sm_count &&
      !(target.batch_invariant && c.ragged);
  const bool three = c.head_dim == 64 || (c.head_dim == 128 && c.cache_size() == 2 && very_long);
  c.warps = c.row_warps = tune("warps", three ? 12 : 8);
  c.producers = 4;
  c.slice = tune("slice", prefill_slice(c));
  c.stages = 2;
}

void tile_for_stream(Config& c, const Problem& problem, bool hopper, const Target& target,
                     const Tuning& tune) {
  const int rows = rows_wanted(problem, target);
  const Batching batching = batching_of(problem, target);
  c.warpgroups = hopper && suits_warpgroups(c, rows, tune);
  if (c.warpgroups) {
    tile_for_warpgroups(c, rows);
  } else {
    tile_for_warps(c, rows, problem.params.cache.heads, batching, hopper, tune);
  }
  fit_ring(c, batching, target, tune);
  while (c.shared_bytes() > target.shared_bytes && c.heads > 1) {
    c.heads /= 2;
    fit_ring(c, batching, target, tune);
  }
  c.two_heads_per_line = c.bulk && c.row_bytes() == 64 && c.heads > 1 && problem.adjoining;
  c.one_tile = !c.ragged && rows < 256 && rows <= c.tile_rows();
  // Only large parts repay the longer start.
  c.equal_parts =
      tune("equal_parts", c.all_warps() >= 12 && batching != Batching::few ? 1 : 0) != 0;
  // Twelve warps leave no registers for the merge to start in.
  c.polled = c.bulk && c.all_warps() < 12 && tune("polled", 1) != 0;
}

Partition partition_of(const Problem& problem, const Config& c, const Target& target,
                       const Tuning& tune) {
  const auto cost_of = [&](int kib) {
    if (c.prefill) return 1024 * kib / (4 * c.head_dim);  // As 16-bit keys and values.
    return ceil_div(4 * 1024 * kib, 2 * c.slice * c.heads * c.row_bytes());
  };
  const bool on_cpu = target.arch == 0;
  const int blocks = tune("blocks", on_cpu ? cpu_blocks : target.sm_count);
  // Writing and merging the prefill kernel's parts takes about as long as 640 keys.
  int whole_cost = c.prefill ? 640 : cost_of(64);
  // Where a tile would be split follows from the other sequences' lengths.
  if (target.batch_invariant) whole_cost = std::numeric_limits<int>::max();
  whole_cost = tune("whole_cost", whole_cost);
  const int gap_kib = c.prefill ? 64 : 96;
  return {.blocks = blocks,
          .head_tiles = problem.params.cache.heads / c.heads,
          .gap = cost_of(tune("gap_kib", on_cpu ? 32 : gap_kib)),
          .least_share = tune("least_share", cost_of(c.prefill ? 128 : 64)),
          .whole_cost = whole_cost,
          .tolerated = 1 + static_cast<float>(tune("tolerance", c.prefill ? 0 : 12)) / 100,
          .per_block = 1.0 / blocks};
}

// Under a window, a sequence's first keys may be dead.
Prefetching prefetching_of(const Problem& problem, const Config& c, const Tuning& tune) {
  const Params& p = problem.params;
  const int sequences = p.batch.packing.sequences;
  if (c.prefill || p.sliding_window < max_length || sequences == 0) return {};
  const int granules = tune("prefetch_kib", 48) * 1024 / (2 * c.granule_bytes());
  return {lesser(granules, 2 * (c.all_warps() - 1)), Divisor::of(p.cache.heads / c.heads),
          Divisor::of(sequences)};
}

// The workspace has headers, softmax statistics and parts, in that order.
struct Layout {
  i64 stats, parts, end;

  Layout(int blocks, int rows, int head_dim)
      : stats(round_up<i64>(2L * blocks * i64{sizeof(PartHeader)}, 128)),
        parts(stats + 2L * blocks * rows * i64{sizeof(SoftmaxStats)}),
        end(parts + 2L * blocks * rows * head_dim * i64{sizeof(float)}) {}
};

// For the largest tile that any batch or query length can lead to, so that one size serves them
// all.
i64 workspace_bytes(const Schedule& plan, int most_rows) {
  return Layout(plan.partition.blocks, greater(most_rows, plan.config.block_rows()),
                plan.config.head_dim)
      .end;
}

Schedule plan_for_cpu(const Problem& problem, const Target& target, const Tuning& tune) {
  Config c = problem.config;
  c.heads = c.row_warps = 1;
  c.rows = lesser(rows_wanted(problem, target), CpuSlice::max_rows);
  c.slice = CpuSlice::keys;
  Schedule plan{cpu_launch("sliced", tune), c, partition_of(problem, c, target, tune)};
  plan.workspace_bytes = workspace_bytes(plan, CpuSlice::max_rows);
  return plan;
}

// Its Config has only what it needs, so that many plans share the kernel.
Launch plan_merge(const Config& c, i64 blocks, const Target& target, const Tuning& tune) {
  Config merging{};
  merging.merging = true;
  merging.polled = c.polled;
  merging.output = c.output;
  merging.head_dim = c.head_dim;
  merging.group = c.group;
  merging.heads = c.heads;
  merging.rows = c.tile_rows();
  merging.row_warps = 1;
  merging.warps = tune("merge_warps", c.block_rows() * c.head_dim >= 4096 && c.warps == 8 ? 12 : 8);
  return {.kernel = {merge_kernel, merging},
          .grid = {(c.polled ? 1 : 2) * blocks, 1, 1},
          .threads = merging.threads(),
          .dependent = target.arch >= 90};
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm = choose_algorithm(problem.algorithm, target);
  if (target.arch == 0) return plan_for_cpu(problem, target, tune);

  const bool hopper = algorithm == Algorithm::hopper;
  Config c = problem.config;
  c.bulk = hopper && bulk_refusal(problem) == nullptr && tune("bulk", 1) != 0;
  c.native_fp8 = c.cache == DType::float8_e4m3fn && target.arch >= 89 && tune("native_fp8", 1) != 0;
  if (c.bulk && prefill_refusal(problem) == nullptr &&
      tune("prefill", rows_wanted(problem, target) > 128 ? 1 : 0) != 0) {
    tile_for_prefill(c, problem, target, tune);
  } else {
    tile_for_stream(c, problem, hopper, target, tune);
  }

  const Partition partition = partition_of(problem, c, target, tune);
  const Batch& batch = problem.params.batch;
  const i64 blocks =
      batch.tokens > 0 && batch.packing.sequences_to_visit() > 0 ? partition.blocks : 0;
  Schedule plan{{.algorithm = name_of(algorithm),
                 .kernel = {c.prefill ? prefill : stream, c},
                 .grid = {blocks, 1, 1},
                 .threads = c.threads(),
                 .shared_bytes = c.shared_bytes(),
                 .dependent = problem.dependent && target.arch >= 90},
                c,
                partition,
                prefetching_of(problem, c, tune),
                plan_merge(c, blocks, target, tune)};
  plan.workspace_bytes = workspace_bytes(plan, 8 * most_warp_rows(c));
  return plan;
}

Params Schedule::complete(const Problem& problem) const {
  const Layout layout(partition.blocks, config.block_rows(), config.head_dim);
  Params p = problem.params;
  p.partition = partition;
  p.prefetching = prefetching;
  p.headers = reinterpret_cast<PartHeader*>(problem.workspace.data);
  p.stats = problem.workspace.data + layout.stats;
  p.parts = problem.workspace.data + layout.parts;
  return p;
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  const int alignment = problem.config.alignment;
  if (target.arch != 0 && alignment < 16) {
    notes.push_back(concat(
        "the cache's rows are not aligned to 16 bytes, so they move in pieces of ", alignment));
  } else if (const char* reason = bulk_refusal(problem); reason != nullptr && target.arch == 90) {
    notes.push_back(concat("threads copy the cache, and not TMA, since ", reason));
  }
  if (const char* reason = prefill_refusal(problem);
      reason != nullptr && target.arch == 90 && rows_wanted(problem, target) > 128) {
    notes.push_back(concat("long queries take the decode kernel, since ", reason));
  }
  if (target.batch_invariant)
    notes.emplace_back("in the batch-invariant mode, no sequence's keys are split");
  note_dependent_launch(problem.dependent, target, notes);
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems;
  Problem variant = problem;
  for (const int alignment : {size_of(problem.config.cache), 8, 16}) {
    if (problem.config.row_bytes() % alignment != 0) continue;
    variant.config.alignment = alignment;
    for (const int layout : {0, 1, 2}) {
      variant.mappable = layout > 0 && alignment == 16;
      variant.adjoining = layout > 1;
      for (const int query_len : {1, 2, 4, 8, 16, 32, 64, 128, 256, max_length / 64}) {
        variant.query_len = query_len;
        variant.config.single = variant.query_len == 1 && !variant.config.ragged;
        for (const int sequences : {1, target.sm_count / 2, target.sm_count}) {
          variant.params.batch.packing.sequences = sequences;
          for (const bool aligned : {true, false}) {
            variant.params.aligned = aligned;
            problems.push_back(variant);
          }
        }
      }
    }
  }
  return problems;
}

}  // namespace plait::attention
