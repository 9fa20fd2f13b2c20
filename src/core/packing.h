// Sequences packed along one token axis. Compiled for host and device.
#pragma once

#include "core/view.h"

namespace plait {

/// The offsets live on the device and cannot be refused, so every use of them is clamped.
struct Packing {
  struct Span {
    i64 first, end;
  };

  Indices offsets;  ///< [sequences + 1]; if null, each sequence has all of a row's tokens.
  i64 tokens;
  int sequences;

  PLAIT_INLINE i64 offset(int index) const {
    if (offsets.view.data == nullptr) return index == 0 ? 0 : tokens;
    return clamped<i64>(offsets(index), 0, tokens);
  }

  PLAIT_INLINE Span span(int sequence) const {
    if (offsets.view.data == nullptr) return {0, tokens};
    const i64 first = offset(sequence);
    return {first, greater(first, offset(sequence + 1))};
  }

  /// The last sequence that starts at or before a packed token.
  PLAIT_INLINE int sequence_at(i64 token) const {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offset(middle) <= token ? low : high) = middle;
    }
    return low;
  }

  /// Rows need zeroing even if there is no sequence, so sequence 0 is visited then too.
  constexpr int sequences_to_visit() const { return greater(sequences, tokens > 0 ? 1 : 0); }

  /// Calls `zero(token)` for one worker's share of the rows that no sequence owns.
  template <class Zero>
  PLAIT_INLINE void for_unowned(int worker, int workers, Zero zero) const {
    if (worker >= workers) return;
    const i64 first = offset(0);
    const i64 end = offset(sequences);
    for (i64 token = worker; token < first; token += workers) zero(token);
    for (i64 token = end + worker; token < tokens; token += workers) zero(token);
  }

  /// With a worker for each sequence.
  template <class Zero>
  PLAIT_INLINE void for_unowned(int sequence, Zero zero) const {
    for_unowned(sequence, greater(sequences, 1), zero);
  }
};

}  // namespace plait
