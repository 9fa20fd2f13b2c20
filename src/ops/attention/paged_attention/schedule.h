// Shares a batch's work equally among a fixed number of blocks, from lengths on the device, as
// Stream-K does.
//
// The tiles of all sequences are laid end to end, each as long as its cost and with a gap before it
// for the cost of changing tiles, and that line is cut into equal shares. A tile that a cut falls
// in is split by keys. Its parts go to the workspace, and are merged afterwards. Only a block's
// first and last piece can be such parts.
//
// No key is requested until a block has found its first piece, so that path avoids divisions.
#pragma once

#include "ops/attention/paged_attention/mask.h"
#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

struct Slices {
  int first, end;
};

PLAIT_INLINE Slices slices_of(Config c, const Keys& keys) {
  const int first = static_cast<int>(static_cast<u32>(keys.first) / c.slice);
  return {first,
          keys.end > keys.first ? static_cast<int>(ceil_div<u32>(keys.end, c.slice)) : first};
}

/// A sequence's tiles. All are given their mean cost, so that finding one takes no search.
struct SequenceCost {
  int row_tiles, cost;
  i64 total;
};

PLAIT_INLINE SequenceCost sequence_cost(Config c, const Params& p, Sequence s) {
  s.tokens = tokens_of(c, s);
  const u32 rows = s.tokens * c.group;
  const int row_tiles =
      c.one_tile ? 1 : static_cast<int>(greater(ceil_div<u32>(rows, c.tile_rows()), 1U));
  const auto slices_at = [&](int first_row) {
    const int tile_rows = static_cast<int>(lesser<u32>(rows - first_row, c.tile_rows()));
    const auto [first, end] = slices_of(c, tile_mask_of(c, p, s, first_row, tile_rows).any);
    return end - first;
  };
  int slices = slices_at(0);
  if (row_tiles > 1) slices = (slices + slices_at((row_tiles - 1) * c.tile_rows()) + 1) >> 1;
  const u32 slice_cost = greater(lesser<u32>(rows, c.tile_rows()) / (16 * c.cache_size()), 4U);
  const int cost = greater(slices * static_cast<int>(slice_cost), 1);
  return {row_tiles, cost, i64{row_tiles} * p.partition.head_tiles * (cost + p.partition.gap)};
}

/// Of some sequences, with the costs of their cheapest and costliest tiles.
struct alignas(16) CostTotals {
  i64 total = 0;
  int min_cost = 0x7fffffff, max_cost = 0;

  PLAIT_INLINE void add(const CostTotals& other) {
    *this = {total + other.total, lesser(min_cost, other.min_cost),
             greater(max_cost, other.max_cost)};
  }
  PLAIT_INLINE void add(const SequenceCost& costs) {
    add(CostTotals{costs.total, costs.cost, costs.cost});
  }
};

PLAIT_INLINE i64 share_of(const Params& p, const CostTotals& all) {
  const auto even = static_cast<i64>(static_cast<double>(all.total) * p.partition.per_block) + 1;
  return greater<i64>(even, p.partition.least_share);
}

/// The costliest tile that is not split. None is, if no block can then get much over its share, as
/// when lengths are alike: the other blocks leave it their bandwidth, and there is nothing to
/// merge.
PLAIT_INLINE int whole_cost_of(const Params& p, const CostTotals& all, i64 share) {
  const auto length = static_cast<float>(share);
  const float most_tiles =
      ceilf(quotient(length, static_cast<float>(all.min_cost + p.partition.gap)));
  const bool even = most_tiles * static_cast<float>(all.max_cost + p.partition.gap) <=
                    p.partition.tolerated * length;
  return even ? all.max_cost : p.partition.whole_cost;
}

/// A block's share, and the sequence that it starts in, `skipped` from that one's start.
struct alignas(16) Start {
  Sequence sequence;
  i64 share, skipped;
  int whole_cost;
};

/// A block's part of a tile.
struct Piece {
  Sequence sequence;
  PartHeader header;
  TileMask mask;
  Slices slices;
};

/// Where the header goes when `block` has that `part` of a tile.
PLAIT_INLINE int header_of(int block, int part) { return 2 * block + (part == 0 ? 1 : 0); }

/// Likewise the part itself. A tile's parts are neighbours, and end before those of the next tile,
/// which starts in its last block at the soonest.
PLAIT_INLINE int slot_of(int block, int part) { return header_of(block - part, 0) + part; }

/// Takes `before` and `after`, in cost, off the ends of a whole tile.
PLAIT_INLINE void trim(Piece& piece, int cost, int before, int after, i64 share) {
  // Neighbouring blocks work their common cut out alike, whatever the rounding.
  const Slices all = piece.slices;
  const int count = all.end - all.first;
  const float density = quotient(static_cast<float>(count), static_cast<float>(cost));
  const auto slice_at = [&](int done) {
    return all.first + lesser(static_cast<int>(static_cast<float>(done) * density), count);
  };
  piece.slices = {slice_at(before), after > 0 ? slice_at(cost - after) : all.end};
  const auto step = static_cast<u32>(lesser<i64>(share, cost));
  piece.header.part = static_cast<int>(ceil_div<u32>(before, step));
  piece.header.parts = piece.header.part + 1 + static_cast<int>(ceil_div<u32>(after, step));
}

/// Calls `visit(piece)` for each piece of a share, in order.
template <class Visit>
PLAIT_INLINE void for_pieces(Config c, const Params& p, const Start& start, Visit visit) {
  i64 at = -start.skipped;  // Of the next tile, from the start of the share.
  for (Sequence s = start.sequence; s.index < p.batch.packing.sequences;) {
    s.tokens = tokens_of(c, s);
    const SequenceCost costs = sequence_cost(c, p, s);
    const bool whole = costs.cost <= start.whole_cost;  // It goes to the block that it starts in.
    for (int head = 0; head < p.cache.heads; head += c.heads) {
      for (int turn = 0; turn < costs.row_tiles; ++turn, at += costs.cost) {
        at += p.partition.gap;
        if (at >= start.share) return;
        if (at + (whole ? 1 : costs.cost) <= 0) continue;
        // Causal tiles grow along a sequence, so they are taken from both ends in turn.
        const int row = (turn % 2 == 0 ? costs.row_tiles - 1 - turn / 2 : turn / 2) * c.tile_rows();
        const int rows = lesser(s.tokens * c.group - row, c.tile_rows());
        const TileMask mask = tile_mask_of(c, p, s, row, rows);
        Piece piece{
            s, {{s.index, s.first_token, head, row, rows}, 0, 1}, mask, slices_of(c, mask.any)};
        if (!whole) {
          trim(piece, costs.cost, static_cast<int>(greater<i64>(-at, 0)),
               static_cast<int>(greater<i64>(at + costs.cost - start.share, 0)), start.share);
        }
        visit(piece);
      }
    }
    if (at + p.partition.gap >= start.share || s.index + 1 == p.batch.packing.sequences) return;
    s = sequence_of(c, p, s.index + 1);
  }
}

}  // namespace plait::attention
