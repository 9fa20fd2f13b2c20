// Which keys a query token sees. The kernels and the CPU use this.
#pragma once

#include "ops/attention/paged_attention/params.h"

namespace plait::attention {

struct Keys {
  int first, end;

  PLAIT_INLINE bool cover(int first_key, int count) const {
    return first_key >= first && first_key + count <= end;
  }
};

/// A run of keys, and then key `run.end + i` for each bit i of `drafts`.
struct RowMask {
  Keys run;
  u32 drafts;

  PLAIT_INLINE bool sees(Config c, int key) const {
    const auto draft = static_cast<u32>(key - run.end);
    return (key >= run.first && key < run.end) ||
           (c.tree && draft < max_drafts && (drafts >> draft & 1) != 0);
  }
};

PLAIT_INLINE int token_of(Config c, int row) {
  return c.single ? 0 : static_cast<int>(static_cast<u32>(row) / c.group);
}

/// A sequence with more tokens than a mask has bits is a prefill chunk, and causal.
PLAIT_INLINE bool is_masked(Config c, const Sequence& s) {
  return c.tree && s.tokens <= max_drafts;
}

PLAIT_INLINE u32 read_draft_mask(Config c, const Params& p, const Sequence& s, int token) {
  if (!is_masked(c, s) || token >= s.tokens) return 0;
  return *reinterpret_cast<const u32*>(p.draft_mask.at(s.index, s.first_token + token));
}

/// In a tree a token's position is its depth, so the window counts its ancestors and not their
/// siblings. It then sees what it would if its branch were decoded alone.
PLAIT_INLINE RowMask row_mask_of(Config c, const Params& p, const Sequence& s, int token,
                                 u32 mask) {
  if (!is_masked(c, s)) return {{s.past() + token + 1 - p.sliding_window, s.past() + token + 1}, 0};
  if (token >= s.tokens) return {};
  mask &= ~0U >> (max_drafts - s.tokens);
  const int depth = count_ones(mask & ((1U << token) - 1));
  for (int hidden = depth + 1 - p.sliding_window; hidden > 0; --hidden) mask &= mask - 1;
  return {{s.past() + depth + 1 - p.sliding_window, s.past()}, mask};
}

/// The keys that some row of a tile may see, and those that all do.
struct TileMask {
  Keys any, all;
};

PLAIT_INLINE TileMask tile_mask_of(Config c, const Params& p, const Sequence& s, int first_row,
                                   int rows) {
  const bool masked = is_masked(c, s);
  // One past the positions of the tile's first token and its last.
  const int low = s.past() + 1 + (masked ? 0 : token_of(c, first_row));
  const int high = masked ? s.length : s.past() + 1 + token_of(c, first_row + rows - 1);
  const int first = greater(low - p.sliding_window, 0);
  return {.any = {first, rows > 0 ? greater(high, first) : first},
          .all = {high - p.sliding_window, masked ? s.past() : low}};
}

}  // namespace plait::attention
