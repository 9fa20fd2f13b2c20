// What host and device share: the kernels' compile-time Config and their run-time Params.
#pragma once

#include "ops/attention/runs.h"

namespace plait::selection {

using attention::no_page;
using attention::Sequence;

inline constexpr int max_heads = 64;

/// That a row of the page table covers.
inline constexpr int max_runs = 1 << 24;

struct Config {
  // From the call.
  DType dtype;
  int heads, head_dim;
  int alignment;  ///< Of the cache's rows, in bytes: 16 or one element.
};

struct Params {
  attention::RunBatch batch;
  View<4> q;    ///< [sequence, token, head, channel]
  View<3> k;    ///< [page, run, channel]
  View<3> out;  ///< [sequence, token, rank]
  int pages;
  Divisor page_size;
  int top_k;
  bool aligned;  ///< The rows of q, to eight elements.

  /// Null on a page outside the pool, whose keys read as zeros.
  PLAIT_INLINE const char* key(int sequence, int run) const {
    const i64 page = live_slot(batch.page_table(sequence, page_size.quotient(run)), pages, no_page);
    return page == no_page ? nullptr : k.at(page, page_size.remainder(run));
  }
};

}  // namespace plait::selection
