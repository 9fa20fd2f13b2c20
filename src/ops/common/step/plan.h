// The tiling and launch of a recurrent step. Its thresholds are from sweeps on an H100
// (benchmarks/sweep.py); other architectures inherit them.
#pragma once

#include <string>
#include <vector>

#include "ops/common/step/checks.h"
#include "runtime/launch.h"

namespace plait::step {

/// How much of the GPU the batch's states take up.
enum class Footprint {
  tiny,      ///< Latency is everything.
  small,     ///< Likewise, and with dependent launch the next kernel's states fit beside these.
  moderate,  ///< One wave of ordinary blocks.
  one_wave,  ///< Fits on chip only in large blocks. That spares a second round of latencies.
  large,
  streaming,  ///< Several waves even of the largest blocks.
};

/// Planning sees the batch only through this, so a few batches stand for all of them in `traffic`.
Footprint footprint_of(const Config& c, int groups, const Routing& p, const Target& target);

/// Sets the fields of the protocol that come from the plan. Returns whether the launch is
/// dependent.
bool plan_protocol(Protocol& c, const Routing& p, const Target& target);

/// The most lanes, up to `most`, that share a row's chunks evenly; or nearly so, if few do.
int lanes_across_row(const Config& c, int most);

/// The lanes set the order of a row's sum. Every tiling that `auto` picks has these, whatever the
/// batch, so a sequence's bits do not depend on its batch.
int usual_lanes(const Config& c);

/// About `chunks` chunks for each lane, in a tile that divides the head if a near size does.
int rows_per_team(const Config& c, int chunks);

/// Otherwise finding a tile's head takes each thread a division.
inline bool addresses_are_cheap(const Config& c) { return ceil_pow2(c.head_dim) == c.head_dim; }

inline Footprint usual_late_release(const Config& c) {
  return c.tokens == 1 ? Footprint::tiny : Footprint::small;
}

/// What a family's recurrence asks of a tiling with direct loads.
struct TilingHints {
  int lanes;
  int chunks, warps;    ///< For each lane, and for each block.
  int tiles = 1;        ///< Of that many chunks, for a warp with a log to take in turn.
  int most_chunks;      ///< That fit in a lane's registers.
  bool operands_first;  ///< They are requested while the slot is on its way.
  /// Up to this, the next kernel is released after the wait. Released sooner, small kernels pile up
  /// on a few multiprocessors.
  Footprint release_late_up_to;
  int registers;  ///< That a thread may have.
};

/// With a log, every family's is the same.
TilingHints log_tiling_hints(const Config& c, Footprint footprint);

/// Adjusts a tiling to what a log needs of it, if there is one.
void fit_log(Config& c);

void tile_directly(Config& c, const TilingHints& hints, const Tuning& tune);

void plan_l2_prefetch(Config& c, Footprint footprint, const Target& target, const Tuning& tune);

/// Sets the rest of a tiled config: when it requests and releases, and its registers.
void plan_schedule(Config& c, Footprint footprint, const TilingHints& hints, const Tuning& tune);

/// Narrows the block until it fits in shared memory, and completes the plan.
template <class C>
Launch launch_of(const char* algorithm, const KernelTemplate& source, C c, int groups,
                 const Routing& p, const Target& target, const TilingHints& hints,
                 const Tuning& tune) {
  const Footprint footprint = footprint_of(c, groups, p, target);
  while (c.log > 0 && c.shared_bytes() > target.shared_bytes && c.tiles > 1) c.tiles /= 2;
  while (c.shared_bytes() > target.shared_bytes && c.warps > 1) c.warps /= 2;
  fit_log(c);
  plan_l2_prefetch(c, footprint, target, tune);
  plan_schedule(c, footprint, hints, tune);
  return {.algorithm = algorithm,
          .kernel = {source, c},
          .grid = grid_of(i64{c.group_blocks()} * groups, p.packing.sequences_to_visit()),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes(),
          .dependent = p.dependent && target.arch >= 90};
}

std::vector<std::string> notes_of(const Config& c, const Routing& p, const Target& target);

/// The problem at each class of alignment, tokens and batch.
template <class Problem>
std::vector<Problem> traffic_of(const Problem& problem) {
  std::vector<Problem> problems;
  Problem variant = problem;
  const int line = problem.config.line_bytes();
  for (int alignment = size_of(problem.config.state); alignment <= 16; alignment *= 2) {
    variant.config.alignment = lesser(alignment, line & -line);
    const int most = problem.config.log > 0 ? ceil_pow2(problem.config.log) : max_tokens;
    for (int tokens = 1; tokens <= most; tokens *= 2) {
      variant.params.tokens = tokens;
      for (i64 batch = 1; batch <= max_batch; batch *= 2) {
        variant.params.batch = static_cast<int>(batch);
        problems.push_back(variant);
      }
    }
  }
  return problems;
}

}  // namespace plait::step
