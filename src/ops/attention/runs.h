// Which runs of its sequence a query may see. Selection and sparse attention use this, in their
// kernels and on the CPU.
#pragma once

#include "ops/attention/cache.h"

namespace plait::attention {

inline constexpr int max_run_length = 64;
inline constexpr int max_top_k = 65536;

/// A batch whose sequences are divided into runs of `run_length` tokens.
struct RunBatch : Batch {
  Indices positions;  ///< [sequence, token]; may be null.
  Divisor run_length;

  PLAIT_INLINE bool ragged() const { return packing.offsets.view.data != nullptr; }

  /// On the inputs' token axis, or without cu_seqlens their two leading axes.
  PLAIT_INLINE i64 all_tokens() const {
    return ragged() ? tokens : i64{tokens} * packing.sequences;
  }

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

}  // namespace plait::attention
