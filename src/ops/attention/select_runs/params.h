// What host and device share: the kernels' compile-time Config and their run-time Params.
#pragma once

#include "ops/attention/runs.h"

namespace plait::selection {

using attention::no_page;
using attention::Sequence;

inline constexpr int max_heads = 64;

/// That a row of the page table covers.
inline constexpr int max_runs = 1 << 24;

/// The runs that a warp scores at once.
inline constexpr int warp_runs = 32;

/// The scores that a thread of the second kernel holds at once.
inline constexpr int held_scores = 32;

/// Of its histogram.
inline constexpr int bins = 2048;

/// The second kernel has only `warps`.
struct Config {
  // From the call.
  DType dtype;
  int heads, head_dim;
  int alignment;  ///< Of the cache's rows, in bytes: 16 or one element.

  // From the plan.
  int warps;
  bool streaming;  ///< Keys are read once, so they are the first to leave L2.
  bool native_fp8;

  PLAIT_FIELDS(dtype, heads, head_dim, alignment, warps, streaming, native_fp8)

  constexpr int threads() const { return 32 * warps; }
  /// Registers go to a warp's keys, or in the second kernel to a thread's scores.
  constexpr int blocks_per_sm() const {
    return greater((heads == 0 ? 1024 : padded_dim() <= 128 ? 512 : 256) / threads(), 1);
  }

  /// An upper bound of the second kernel's shared memory, which it asserts.
  constexpr int picking_bytes(int top_k) const {
    return 4 * bins + threads() * held_scores / 4 + 256 + 4 * top_k;
  }

  /// What the tensor cores multiply. fp16 holds every 8-bit number exactly.
  constexpr DType operand() const { return dtype == DType::bfloat16 ? dtype : DType::float16; }
  /// Four lanes read 64 bytes of a row.
  constexpr int padded_dim() const { return round_up(head_dim, size_of(dtype) == 1 ? 64 : 32); }
  constexpr int head_pairs() const { return ceil_div(heads, 2); }
  /// In shared memory. Padded, so that two tokens that are read together fall in different banks.
  constexpr int token_bytes() const { return head_pairs() * padded_dim() * 4 + 64; }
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

  // From the plan.
  attention::Tiling tiling;
  Divisor sequence_tokens;  ///< Without cu_seqlens.
  float* scores;            ///< [token - tiling.begin, run]
  i64 score_stride;

  /// From the run's `entry` of the table. Null on a page outside the pool, which reads as zeros.
  PLAIT_INLINE const char* key(i64 entry, int run) const {
    const i64 page = live_slot(entry, pages, no_page);
    return page == no_page ? nullptr : k.at(page, page_size.remainder(run));
  }
};

}  // namespace plait::selection
