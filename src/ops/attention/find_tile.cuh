// Finds a block's tile of queries. With cu_seqlens, only the device knows how many tiles there are.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/attention/runs.h"

namespace plait::attention {

/// Some queries of one sequence. `first` counts from the sequence's first query.
struct TokenTile {
  Sequence sequence;
  int first, tokens;
  Indices::Raw length;  ///< On its way, so that other loads need not wait for it.

  /// Sets `sequence.length`.
  PLAIT_INLINE void wait_for_length(const RunBatch& batch) {
    sequence.length = static_cast<int>(
        clamped<i64>(batch.lengths.value(pin_register(length)), 0, batch.capacity));
  }

  /// On the inputs' token axis.
  PLAIT_INLINE int token(int i) const { return sequence.first_token + first + i; }
};

/// `choose(tiles)` gives the tile's index from their number. One out of range gives no tokens. The
/// whole warp must call it.
template <class Choose>
PLAIT_INLINE TokenTile find_tile(const RunBatch& batch, bool ragged, const Tiling& tiling,
                                 Choose choose) {
  const int size = tiling.tokens.value;
  if (!ragged) {
    const int chosen = choose(tiling.tiles);
    if (chosen < 0 || chosen >= tiling.tiles) return {};
    const int index = tiling.first_tile + chosen;
    const int first = tiling.per_sequence.remainder(index) * size;
    const int sequence = tiling.per_sequence.quotient(index);
    return {{sequence, 0, batch.tokens, 0},
            first,
            lesser(size, batch.tokens - first),
            batch.lengths.read(sequence)};
  }

  const auto offset = [&](int sequence) {
    return clamped(static_cast<int>(batch.packing.offset(sequence)), tiling.begin, tiling.end);
  };
  // Each round divides the sequences that are left among the lanes, and keeps one lane's.
  int low = 0;
  int index = -1;
  for (int count = batch.packing.sequences; index < 0 || count > 1;) {
    const int share = ceil_div(count, warp_size);
    const int end = low + lesser((lane_id() + 1) * share, count);
    i64 mine = 0;
#pragma unroll 2
    for (int i = low + lane_id() * share; i < end; ++i) {
      mine += tiling.tokens.quotient(greater(offset(i + 1) - offset(i), 0) + size - 1);
    }
    const i64 through = inclusive_sum(mine);
    if (index < 0) {
      // Offsets out of order may make more tiles than the launch has.
      const i64 all = __shfl_sync(whole_warp, through, warp_size - 1);
      const int tiles = static_cast<int>(lesser<i64>(all, tiling.tiles));
      index = choose(tiles);
      if (index < 0 || index >= tiles) return {};
    }
    const int owner = count_ones(__ballot_sync(whole_warp, through <= index));
    index -= __shfl_sync(whole_warp, static_cast<int>(through - mine), owner);
    low += owner * share;
    count = lesser(share, count - owner * share);
  }
  const Indices::Raw length = batch.lengths.read(low);
  const int first = static_cast<int>(batch.packing.offset(low));
  const int end = static_cast<int>(batch.packing.offset(low + 1));
  const int token = greater(first, tiling.begin) + index * size;
  return {{low, first, end - first, 0},
          token - first,
          lesser(size, lesser(end, tiling.end) - token),
          length};
}

}  // namespace plait::attention
