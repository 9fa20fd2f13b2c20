// Shares a batch's work equally among a fixed number of blocks, from lengths on the device.
//
// The tiles of all sequences are laid end to end, each as long as its cost, and that line is cut
// into equal shares. A tile that a cut falls in is split by keys. Its parts go to the workspace,
// and are merged afterwards. Only a block's first and last piece can be such parts.
#pragma once

#include "ops/attention/paged_attention/sight.h"

namespace plait::attention {

struct Slices {
  int first, end;
};

PLAIT_INLINE Slices slices_of(const Config& c, const Keys& keys) {
  const int first = keys.first / c.slice;
  return {first, keys.end > keys.first ? ceil_div(keys.end, c.slice) : first};
}

/// A sequence's tiles. All are given their mean cost, so that finding one takes no search.
struct Load {
  int row_tiles, tiles, cost;

  PLAIT_INLINE i64 total() const { return i64{tiles} * cost; }
};

PLAIT_INLINE Load load_of(const Config& c, const Params& p, const Sequence& s) {
  const int rows = s.tokens * c.group;
  const int row_tiles = greater(ceil_div(rows, c.tile_rows()), 1);
  const auto slices_at = [&](int row) {
    const auto [first, end] =
        slices_of(c, tile_sight(c, p, s, row, lesser(rows - row, c.tile_rows())).any);
    return end - first;
  };
  int slices = slices_at(0);
  if (row_tiles > 1) slices = (slices + slices_at((row_tiles - 1) * c.tile_rows()) + 1) / 2;
  const int slice_cost = greater(lesser(rows, c.tile_rows()) / (16 * size_of(c.cache)), 4);
  return {row_tiles, row_tiles * (p.cache.heads / c.heads), slices * slice_cost + p.tile_cost};
}

PLAIT_INLINE i64 share_of(const Params& p, i64 total) {
  return greater<i64>(ceil_div<i64>(total, p.blocks), p.least_share);
}

/// Where a block's share starts: in `sequence`, which has `before` of the line ahead of it.
struct Start {
  i64 share, before;
  int sequence;
};

/// A block's part of a tile.
struct Piece {
  Sequence sequence;
  Label label;
  TileSight sight;
  Slices slices;
};

/// The slot in the workspace for `part` of a tile, when `block` has that part.
PLAIT_INLINE int slot_of(int block, int part) { return 2 * block + (part == 0 ? 1 : 0); }

/// Calls `visit(piece)` for each piece of the block's share, in order.
template <class Visit>
PLAIT_INLINE void for_pieces(const Config& c, const Params& p, const Start& start, int block,
                             Visit visit) {
  const i64 share = start.share;
  i64 at = start.before - block * share;  // Of the next tile, from the start of the share.
  for (int index = start.sequence; index < p.batch.packing.sequences && at < share; ++index) {
    const Sequence s = p.batch.sequence(c.ragged, index);
    const Load load = load_of(c, p, s);
    const bool whole = load.cost <= p.whole_cost;  // It goes to the block that it starts in.
    int tile = at < 0 ? static_cast<int>(((whole ? load.cost - 1 : 0) - at) / load.cost) : 0;
    for (at += i64{tile} * load.cost; tile < load.tiles && at < share; ++tile, at += load.cost) {
      // Causal tiles grow along a sequence, so they are taken from both ends in turn.
      const int turn = load.row_tiles == 1 ? 0 : tile % load.row_tiles;
      const int head = (load.row_tiles == 1 ? tile : tile / load.row_tiles) * c.heads;
      const int row = (turn % 2 == 0 ? load.row_tiles - 1 - turn / 2 : turn / 2) * c.tile_rows();
      const int rows = lesser(s.tokens * c.group - row, c.tile_rows());
      const TileSight sight = tile_sight(c, p, s, row, rows);
      const Slices all = slices_of(c, sight.any);
      Piece piece{s, {{index, s.first_token, head, row, rows}, 0, 1}, sight, all};
      if (!whole && (at < 0 || at + load.cost > share)) {
        // Neighbouring blocks work their common cut out alike, whatever the rounding.
        const int count = all.end - all.first;
        const float density = static_cast<float>(count) / static_cast<float>(load.cost);
        const auto slice_at = [&](i64 cost) {
          if (cost >= load.cost) return all.end;
          const auto done = static_cast<float>(static_cast<int>(greater<i64>(cost, 0)));
          return all.first + lesser(static_cast<int>(done * density), count);
        };
        piece.slices = {slice_at(-at), slice_at(share - at)};
        piece.label.part = static_cast<int>(ceil_div(greater<i64>(-at, 0), share));
        piece.label.parts = piece.label.part + static_cast<int>(ceil_div(at + load.cost, share));
      }
      visit(piece);
    }
  }
}

}  // namespace plait::attention
