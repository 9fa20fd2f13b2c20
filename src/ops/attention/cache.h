// The paged cache and the sequences in it, as the family's kernels and CPU back ends see them.
#pragma once

#include "core/divisor.h"
#include "core/packing.h"

namespace plait::attention {

inline constexpr int max_head_dim = 256;

/// Of a sequence. A sliding window of this size hides nothing.
inline constexpr int max_length = 1 << 30;

struct Cache {
  View<4> k, v;  ///< [page, token, head, channel]
  int pages;
  Divisor page_size;
  int heads;
};

/// A Scale.
struct Factor {
  View<2> view;  ///< [sequence, head]; null for a number
  float number;

  PLAIT_INLINE float operator()(int sequence, int head) const {
    return view.data != nullptr ? *reinterpret_cast<const float*>(view.at(sequence, head)) : number;
  }
};

/// A sequence's new tokens, which are the last of its `length`.
struct Sequence {
  int index;
  int first_token;  ///< On the inputs' token axis.
  int tokens, length;

  /// Negative if the length leaves no room for all the new tokens.
  PLAIT_INLINE int past() const { return length - tokens; }
};

/// Inputs are indexed [sequence, token, ...]. Packed inputs have stride 0 between sequences.
struct Batch {
  Packing packing;  ///< Without cu_seqlens, it has the sequences and no tokens.
  Indices lengths, page_table;
  int tokens;    ///< Of each sequence, without cu_seqlens.
  int capacity;  ///< The tokens that a row of the page table covers.

  PLAIT_INLINE Sequence sequence(bool ragged, int index) const {
    const int length = static_cast<int>(clamped<i64>(lengths(index), 0, capacity));
    if (!ragged) return {index, 0, tokens, length};
    const auto [first, end] = packing.span(index);
    return {index, static_cast<int>(first), static_cast<int>(end - first), length};
  }
};

inline constexpr int no_page = -1;

/// An entry of the page table, or `no_page` if it is outside the pool.
PLAIT_INLINE int live_page(const Cache& cache, i64 entry) {
  return static_cast<int>(live_slot(entry, cache.pages, no_page));
}

}  // namespace plait::attention
