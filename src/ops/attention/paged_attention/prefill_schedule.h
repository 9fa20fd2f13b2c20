// The prefill kernel's order of work. A sequence's tiles are numbered from its last rows, which see
// the most keys, to its first, with the KV heads innermost.
//
// The longest are dealt out in rounds, one to each block, so the blocks read the same keys at the
// same time and find them in L2. Those that fill no round lie on schedule.h's line, with all the
// tiles of short queries and decodes. A block takes its share of the line first, and then the
// rounds.
#pragma once

#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

PLAIT_INLINE Piece whole_tile(Config c, const Params& p, const Sequence& s, int row_tiles,
                              u32 index) {
  const int row = (row_tiles - 1 - static_cast<int>(index / p.cache.heads)) * c.tile_rows();
  const int head = static_cast<int>(index % p.cache.heads);
  const int rows = lesser(s.tokens * c.group - row, c.tile_rows());
  const TileMask mask = tile_mask_of(c, p, s, row, rows);
  return {s, {{s.index, s.first_token, head, row, rows}, 0, 1}, mask, slices_of(c, mask.any)};
}

/// Which of a sequence's `count` tiles on the line is its `turn`-th. Long and short ones alternate,
/// inwards in one sequence and outwards in the next, so any two neighbours cost about the same.
PLAIT_INLINE int tile_on_line(int sequence, int count, int turn) {
  const int step = turn / 2;
  if (sequence % 2 == 0) return turn % 2 == 0 ? step : count - 1 - step;
  return (count - 1) / 2 + (turn % 2 == 0 ? -step : 1 + step);
}

/// Calls `visit(piece)` for each piece of a `block`'s share of the line.
template <class Visit>
PLAIT_INLINE void for_pieces_on_line(Config c, const Params& p, const Start& start, int block,
                                     Visit visit) {
  if (start.sequence.index >= p.batch.packing.sequences) return;
  const i64 end = lesser(start.shares.length, start.left);
  i64 at = -start.skipped;  // Of the next tile, from the start of the share.
  for (Sequence s = start.sequence;; s = sequence_of(c, p, s.index + 1)) {
    const SequenceCost costs = prefill_cost(c, p, s);
    const int count = costs.row_tiles * p.cache.heads - costs.dealt;
    const int step = costs.cost + p.partition.gap;
    // Rounding may leave one tile too few skipped.
    int turn = greater(
        static_cast<int>(quotient(static_cast<float>(-at), static_cast<float>(step)) - 0.5F), 0);
    for (at += i64{turn} * step; turn < count; ++turn, at += costs.cost) {
      at += p.partition.gap;
      if (at >= end) return;
      if (at + (costs.cost <= start.shares.whole_cost ? 1 : costs.cost) <= 0) continue;
      Piece piece =
          whole_tile(c, p, s, costs.row_tiles, costs.dealt + tile_on_line(s.index, count, turn));
      trim(c, piece, costs.cost, at, start.shares, block);
      visit(piece);
    }
    if (at + p.partition.gap >= end) return;
  }
}

/// Likewise for its tile of each of a sequence's rounds.
template <class Visit>
PLAIT_INLINE void for_dealt_tiles(Config c, const Params& p, const Sequence& s, int block,
                                  Visit visit) {
  const SequenceCost costs = prefill_cost(c, p, s);
  const int blocks = p.partition.blocks;
  int place = s.index % 2 == 0 ? block : blocks - 1 - block;
  for (int first = 0; first < costs.dealt; first += blocks, place = blocks - 1 - place)
    visit(whole_tile(c, p, s, costs.row_tiles, first + place));
}

}  // namespace plait::attention
