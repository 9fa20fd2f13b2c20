// Which runs of its sequence a query may see. Selection and sparse attention use this, in their
// kernels and on the CPU.
#pragma once

#include "ops/attention/cache.h"

namespace plait::attention {

inline constexpr int max_run_length = 64;
inline constexpr int max_top_k = 4096;

/// A batch whose sequences are divided into runs of `run_length` tokens.
struct RunBatch : Batch {
  Indices positions;  ///< [sequence, token]; may be null.
  Divisor run_length;

  constexpr bool ragged() const { return packing.offsets.view.data != nullptr; }

  /// On the inputs' token axis, or without cu_seqlens their two leading axes.
  constexpr i64 all_tokens() const { return ragged() ? tokens : i64{tokens} * packing.sequences; }

  /// How many of its sequence's tokens lie up to a query's position. `token` counts from the
  /// sequence's first query.
  PLAIT_INLINE int visible_tokens(const Sequence& s, int token) const {
    if (positions.view.data == nullptr) return greater(s.past() + token + 1, 0);
    const i64 position = positions(s.index, s.first_token + token);
    return static_cast<int>(clamped<i64>(position, -1, s.length - 1)) + 1;
  }

  /// Also the number of the query's unfinished run.
  PLAIT_INLINE int complete_runs(int visible_tokens) const {
    return run_length.quotient(visible_tokens);
  }
};

/// Divides each sequence's queries into tiles, in order. A launch takes all tiles, or some that
/// follow each other.
struct Tiling {
  Divisor tokens;  ///< The most in a tile.
  int tiles;       ///< In the launch; with cu_seqlens, at most.
  int begin, end;  ///< The launch's range of `all_tokens()`.

  // Without cu_seqlens.
  Divisor per_sequence;
  int first_tile;

  /// Of all the batch's tokens.
  static constexpr Tiling of(const RunBatch& batch, int tokens) {
    const int all = static_cast<int>(batch.all_tokens());
    const int per_sequence = ceil_div(batch.tokens, tokens);
    Tiling tiling{Divisor::of(tokens), 0, 0, all, Divisor::of(greater(per_sequence, 1)), 0};
    tiling.tiles =
        batch.ragged() ? tiling.most_packed(batch) : per_sequence * batch.packing.sequences;
    return tiling;
  }

  constexpr int most_packed(const RunBatch& batch) const {
    const int sequences = lesser(batch.packing.sequences, end - begin);
    return sequences == 0 ? 0 : sequences + (end - begin - sequences) / tokens.value;
  }
};

}  // namespace plait::attention
