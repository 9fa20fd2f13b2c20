// Where a decode step's convolution reads its past inputs and keeps its new ones, for every kernel
// and the CPU. It takes column 0 of each table of slots.
//
// With an accepted count n, the window starts at column n - 1. The step stores that window without
// its oldest input, then all its own inputs, so that the next step can start after any of them. In
// a tree the accepted ones are not neighbours, so the window is gathered.
#pragma once

#include "ops/common/step/protocol.h"
#include "ops/conv/params.h"

namespace plait::conv {

struct SourceIndices {
  Indices::Raw slot, accepted;
};

PLAIT_INLINE SourceIndices read_indices(step::Protocol s, const step::Routing& p, int sequence) {
  return {s.indexed ? p.source.read(sequence) : Indices::Raw{},
          s.accepted ? p.accepted.read(sequence) : Indices::Raw{}};
}

struct Source {
  i64 slot;
  const char* window;  ///< Of channel 0.
  u32 drafts;          ///< The accepted ones, if there is a path.

  /// Counted from `window`.
  PLAIT_INLINE int column(step::Protocol s, int history, int i) const {
    return s.path ? window_column(drafts, history, i) : i;
  }
};

PLAIT_INLINE Source source_of(step::Protocol s, const step::Routing& p, const Pool& pool,
                              int sequence, const SourceIndices& indices) {
  const i64 slot = step::source_slot(s, p, sequence, indices.slot);
  if (s.path) {
    const u32 stored = (1U << lesser(pool.most_accepted, step::max_tokens)) - 1;
    return {slot, pool.state.at(slot),
            greater(accepted_drafts(true, p.accepted, p.path, sequence) & stored, 1U)};
  }
  const i64 column =
      s.accepted ? clamped<i64>(p.accepted.value(indices.accepted), 1, pool.most_accepted) - 1 : 0;
  return {slot, pool.state.at(slot, 0, column), 0};
}

/// Where the sequence's windows go, and which token each one continues.
class Targets {
 public:
  /// Issues the loads, and waits for none.
  PLAIT_INLINE void read(step::Protocol s, const step::Routing& p, int sequence, int count) {
    indices_ = step::read_token_indices(s, p, sequence, 0);
    for (int token = 1; s.tree && token < count; ++token) {
      const int parent = step::parent_of(s, p, p.parents.read(sequence, token), token);
      parents_ |= static_cast<u64>(parent + 1) << 4 * token;
    }
  }

  /// Null to keep none.
  PLAIT_INLINE char* state(step::Protocol s, const step::Routing& p, const Pool& pool,
                           i64 source) const {
    const i64 slot = step::destination_slot(s, p, indices_.destination, source);
    return slot == no_slot ? nullptr : pool.state.at(slot);
  }

  /// Whether the new state is one window. If not, it has every draft, or with no tokens is the old.
  static PLAIT_INLINE bool is_plain(step::Protocol s, const Pool& pool, const char* state,
                                    i64 source, int count) {
    return !s.accepted || (s.redirected && count == 0 && state != pool.state.at(source));
  }

  PLAIT_INLINE char* windows(step::Protocol s, const step::Routing& p, const Pool& pool,
                             i64 source) const {
    const i64 row = s.snapshots ? step::snapshot_row(p, indices_.snapshot_row, source) : no_slot;
    return row == no_slot ? nullptr : pool.windows.at(row);
  }

  PLAIT_INLINE int parent(step::Protocol s, int token) const {
    return s.tree ? static_cast<int>(parents_ >> 4 * token & 15) - 1 : token - 1;
  }

 private:
  step::TokenIndices indices_{};
  u64 parents_ = 0;  // Four bits to a token.
};

}  // namespace plait::conv
