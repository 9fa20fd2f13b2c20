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
  int dealt = 0;  ///< Tiles that are not on the line.
};

/// A long query's longest tiles are dealt out in rounds (prefill_schedule.h). Two rounds in
/// opposite directions give all blocks the same work. So does one, where the query is short for its
/// keys.
PLAIT_INLINE SequenceCost prefill_cost(Config c, const Params& p, const Sequence& s) {
  const u32 rows = s.tokens * c.group;
  const u32 row_tiles = ceil_div<u32>(rows, c.tile_rows());
  const u32 tiles = row_tiles * p.cache.heads;
  const u32 blocks = p.partition.blocks;
  u32 left = tiles;
  u32 rows_left = rows;
  if (tiles >= blocks) {
    const int tokens_in_round =
        static_cast<int>(blocks * c.tile_rows() / (p.cache.heads * c.group));
    const bool alike = s.past() >= lesser(8 * tokens_in_round, p.sliding_window);
    left = tiles % (alike ? blocks : 2 * blocks);
    rows_left = lesser(ceil_div<u32>(left, p.cache.heads) * c.tile_rows(), rows);
  }
  const int middle =
      s.past() + token_of(c, static_cast<int>(rows_left + lesser<u32>(rows, c.tile_rows())) / 2);
  const int cost = clamped(middle, 0, p.sliding_window) + c.slice / 2;
  return {static_cast<int>(row_tiles), cost, i64{left} * (cost + p.partition.gap),
          static_cast<int>(tiles - left)};
}

PLAIT_INLINE SequenceCost sequence_cost(Config c, const Params& p, Sequence s) {
  if (c.prefill) return prefill_cost(c, p, s);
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
  PLAIT_INLINE void add(Config c, const SequenceCost& costs) {
    if (!c.prefill || costs.total > 0) add(CostTotals{costs.total, costs.cost, costs.cost});
  }
};

/// How the line is cut.
struct Shares {
  i64 length;
  int whole_cost;  ///< A tile of no more than this is not split.
  int parts;       ///< If above 1, a share is one tile, and this many blocks have it.

  PLAIT_INLINE i64 start_of(int block) const {
    return static_cast<int>(quotient(static_cast<float>(block) + 0.5F, static_cast<float>(parts))) *
           length;
  }
};

/// No tile is split if no block can then get much over its share, as when lengths are alike: the
/// other blocks leave it their bandwidth, and there is nothing to merge. Failing that, equal tiles
/// are cut alike if few blocks are then idle, since no block has two parts to write.
PLAIT_INLINE Shares shares_of(Config c, const Params& p, const CostTotals& all) {
  const Partition& terms = p.partition;
  const i64 even = static_cast<i64>(static_cast<double>(all.total) * terms.per_block) + 1;
  const i64 share = greater<i64>(even, terms.least_share);
  const auto length = static_cast<float>(share);
  const auto gap = static_cast<float>(terms.gap);
  const float longest = static_cast<float>(all.max_cost) + gap;
  const float most_tiles = ceilf(quotient(length, static_cast<float>(all.min_cost) + gap));
  // What a block may get on top, since splitting would cost as much.
  const float spare = c.prefill ? static_cast<float>(terms.whole_cost) : 0;
  if (c.prefill && all.max_cost <= terms.whole_cost) return {even, terms.whole_cost, 1};
  if (most_tiles * longest <= terms.tolerated * length + spare) return {share, all.max_cost, 1};
  if (c.equal_parts && all.min_cost == all.max_cost && all.max_cost > terms.whole_cost) {
    const int parts = static_cast<int>(quotient(longest, length - 1) + 0.01F);
    const i64 tile = all.max_cost + terms.gap;
    if (parts > 1 && parts * all.total <= terms.blocks * tile &&
        longest <= static_cast<float>(parts) * (terms.tolerated * length + spare / 2)) {
      return {tile, all.max_cost, parts};
    }
  }
  return {share, terms.whole_cost, 1};
}

/// A block's share, and the sequence that it starts in, `skipped` from that one's start.
struct alignas(16) Start {
  Sequence sequence;
  Shares shares;
  i64 skipped;
  i64 left;  ///< Of the line, from there on.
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

/// Trims a whole tile, which lies `at` from the start of a `block`'s share, to what is in the
/// share.
PLAIT_INLINE void trim(Config c, Piece& piece, int cost, i64 at, const Shares& shares, int block) {
  const Slices all = piece.slices;
  const int count = all.end - all.first;
  PartHeader& header = piece.header;
  // Neighbouring blocks work their common cut out alike, whatever the rounding.
  const auto keep = [&](int front, int back, int whole) {
    const float density = quotient(static_cast<float>(count), static_cast<float>(whole));
    const auto slice_at = [&](int done) {
      return all.first + lesser(static_cast<int>(static_cast<float>(done) * density), count);
    };
    piece.slices = {slice_at(front), back > 0 ? slice_at(whole - back) : all.end};
  };
  if (c.equal_parts && shares.parts > 1) {
    header.parts = shares.parts;
    header.part = static_cast<int>(static_cast<u32>(block) % shares.parts);
    keep(header.part, header.parts - 1 - header.part, header.parts);
  } else if (cost > shares.whole_cost) {
    const int before = static_cast<int>(greater<i64>(-at, 0));
    const int after = static_cast<int>(greater<i64>(at + cost - shares.length, 0));
    const auto step = static_cast<u32>(lesser<i64>(shares.length, cost));
    header.part = static_cast<int>(ceil_div<u32>(before, step));
    header.parts = header.part + 1 + static_cast<int>(ceil_div<u32>(after, step));
    // Mirrored, blocks begin on their tiles' first keys and end on the last, so they meet in L2.
    c.prefill ? keep(after, before, cost) : keep(before, after, cost);
  }
}

/// Calls `visit(piece)` for each piece of a share, in order.
template <class Visit>
PLAIT_INLINE void for_pieces(Config c, const Params& p, const Start& start, int block,
                             Visit visit) {
  const i64 share = start.shares.length;
  i64 at = -start.skipped;  // Of the next tile, from the start of the share.
  for (Sequence s = start.sequence; s.index < p.batch.packing.sequences;) {
    s.tokens = tokens_of(c, s);
    const SequenceCost costs = sequence_cost(c, p, s);
    const bool whole =
        costs.cost <= start.shares.whole_cost;  // It goes to the block that it starts in.
    for (int head = 0; head < p.cache.heads; head += c.heads) {
      for (int turn = 0; turn < costs.row_tiles; ++turn, at += costs.cost) {
        at += p.partition.gap;
        if (at >= share) return;
        if (at + (whole ? 1 : costs.cost) <= 0) continue;
        // Causal tiles grow along a sequence, so they are taken from both ends in turn.
        const int row = (turn % 2 == 0 ? costs.row_tiles - 1 - turn / 2 : turn / 2) * c.tile_rows();
        const int rows = lesser(s.tokens * c.group - row, c.tile_rows());
        const TileMask mask = tile_mask_of(c, p, s, row, rows);
        Piece piece{
            s, {{s.index, s.first_token, head, row, rows}, 0, 1}, mask, slices_of(c, mask.any)};
        trim(c, piece, costs.cost, at, start.shares, block);
        visit(piece);
      }
    }
    if (at + p.partition.gap >= share || s.index + 1 == p.batch.packing.sequences) return;
    s = sequence_of(c, p, s.index + 1);
  }
}

}  // namespace plait::attention
