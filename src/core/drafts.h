// Which of a step's drafts were accepted. Compiled for host and device.
#pragma once

#include "core/view.h"

namespace plait {

/// accepted_token_indices, of at most 16 columns. It has none if it is absent.
struct Path {
  Indices indices;
  int columns;
};

/// A bit for each accepted draft of a sequence's last step: the first `counts[sequence]`, or if
/// `by_path` as many as that of those that `path` names.
PLAIT_INLINE u32 accepted_drafts(bool by_path, const Indices& counts, const Path& path,
                                 i64 sequence) {
  const auto count =
      static_cast<int>(clamped<i64>(counts(sequence), 1, by_path ? path.columns : 16));
  if (!by_path) return (1U << count) - 1;
  u32 drafts = 0;
  for (int i = 0; i < count; ++i) drafts |= 1U << clamped<i64>(path.indices(sequence, i), 0, 15);
  return drafts;
}

/// A conv state whose last step kept all its drafts has `history - 1` older inputs before those.
/// This is the column of input `i`, oldest first, of the window that ends with the accepted
/// `drafts`.
PLAIT_INLINE int window_column(u32 drafts, int history, int i) {
  int newer = history - 1 - i;
  for (; newer > 0 && drafts != 0; --newer) drafts ^= 1U << (bit_width(drafts) - 1);
  return history - 2 + bit_width(drafts) - newer;
}

}  // namespace plait
