// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/tensor_map.h"
#include "ops/attention/cache.h"

namespace plait::attention {

/// The most query tokens that a draft mask describes.
inline constexpr int max_drafts = 32;

/// A granule is this many keys of one page: a TMA box, and the depth of one tensor-core product.
inline constexpr int granule = 16;

/// Up to this, the quickest tanh is exact enough: a logit's error is 2e-7 of the cap.
inline constexpr float largest_usual_cap = 50;

/// A row is one query head of one token. A block works on a tile: up to `tile_rows()` rows of each
/// of `heads` KV heads of one sequence. It takes their keys a slice at a time.
struct Config {
  // From the call. An absent tensor has DType::none.
  DType query, cache, output, sinks;
  int head_dim;
  int group;       ///< Query heads to a KV head.
  bool single;     ///< Each sequence has one token.
  bool ragged;     ///< cu_seqlens
  bool tree;       ///< draft_mask
  bool capped;     ///< soft_cap
  bool large_cap;  ///< It is above `largest_usual_cap`.
  int alignment;   ///< Of the cache's rows, in bytes: 16, 8 or one element.

  // From the plan.
  int heads;
  int rows;       ///< To a warp: 8, 16 or 32.
  int row_warps;  ///< The most warps that a head's rows are spread over.
  bool one_tile;  ///< No sequence has more rows than a tile.
  int warps;      ///< Consumers. Those that a tile's rows leave over take turns at its slices.
  int producers;  ///< Warps that copy.
  int slice;      ///< Keys: 16 or 32, and 64 to 128 on wgmma.
  int stages;     ///< Slices in the ring.
  int in_flight;  ///< Slices that may be on their way at once.
  int columns;    ///< Channels of the output that go through shared memory at once.
  bool shared_queries;      ///< They stay in shared memory, since the outputs fill the registers.
  bool bulk;                ///< Whole slices move by tensor map.
  bool two_heads_per_line;  ///< In the ring, as TMA is slow on short lines.
  bool warpgroups;          ///< Products are on wgmma.
  bool native_fp8;
  bool equal_parts;  ///< Tiles of equal cost may each be cut into the same number of parts.
  bool polled;       ///< The merge watches the parts arrive, while the first kernel still runs.
  bool prefill;      ///< The first kernel is prefill.cuh, and not stream.cuh.
  bool merging;      ///< The second kernel.

  PLAIT_FIELDS(query, cache, output, sinks, head_dim, group, single, ragged, tree, capped,
               large_cap, alignment, heads, rows, row_warps, one_tile, warps, producers, slice,
               stages, in_flight, columns, shared_queries, bulk, two_heads_per_line, warpgroups,
               native_fp8, equal_parts, polled, prefill, merging)

  /// Bytes to an element.
  constexpr int cache_size() const { return size_of(cache) == 1 ? 1 : 2; }
  constexpr int wideners() const { return warpgroups && cache_size() == 1 ? 4 : 0; }
  constexpr int wide_stages() const { return wideners() > 0 ? 3 : 0; }
  /// Only two stages of such long rows fit, so their keys and their values come and go apart.
  constexpr bool separate_kv() const { return warpgroups && head_dim > 128; }
  /// Warps that prepare the parts for a merge that polls.
  constexpr int announcers() const { return polled && !merging ? 1 : 0; }
  constexpr int all_warps() const { return warps + producers + wideners() + announcers(); }
  constexpr int threads() const { return 32 * all_warps(); }
  constexpr int blocks_per_sm() const { return merging ? 768 / threads() : 1; }
  constexpr int tile_rows() const { return rows * row_warps; }
  constexpr int block_rows() const { return heads * tile_rows(); }

  /// What the tensor cores multiply. fp16 holds every 8-bit number exactly.
  constexpr DType operand() const { return cache == DType::bfloat16 ? cache : DType::float16; }
  constexpr int row_bytes() const { return head_dim * cache_size(); }
  /// A warp reads values 32 bytes at a time.
  constexpr int padded_dim() const { return round_up(row_bytes(), 32) / cache_size(); }

  /// In the ring a slice lies as [granule, head, line of the row, key, line_bytes()], swizzled; or
  /// for wgmma, which needs all its keys in line, as [line, key, line_bytes()].
  constexpr int line_bytes() const { return round_up(row_bytes(), 64) % 128 == 0 ? 128 : 64; }
  constexpr int line_heads() const { return two_heads_per_line ? 2 : 1; }
  constexpr int lines() const { return ceil_div(row_bytes(), line_bytes()); }
  /// Keys are read in whole lines.
  constexpr int key_dim() const { return lines() * line_bytes() / cache_size(); }
  constexpr int granule_bytes() const { return heads * lines() * granule * line_bytes(); }
  constexpr int granule_stride() const {
    return warpgroups ? granule * line_bytes() : granule_bytes();
  }
  constexpr int line_stride() const { return (warpgroups ? slice : granule) * line_bytes(); }
  constexpr int box_lines() const { return warpgroups ? 1 : lines(); }
  constexpr int stage_bytes() const { return 2 * slice / granule * granule_bytes(); }

  /// A producer has a lane for each key, so a group of two shares a long slice.
  constexpr int slice_producers() const { return ceil_div(slice, 32); }
  constexpr int producer_groups() const { return producers / slice_producers(); }
  constexpr int least_team() const { return warpgroups ? 4 : heads; }

  /// Whether a lane's outputs come as the even channels of 16, and then the odd.
  constexpr bool interleaves() const { return cache_size() == 1 && !warpgroups; }
  constexpr int exchange_rows() const { return lesser(rows, 16); }
  /// Padded, so that the rows that a warp writes together fall in different banks.
  constexpr int warp_output_stride() const { return columns + (interleaves() ? 16 : 8); }
  constexpr int exchange_bytes() const {
    return greater(block_rows() * key_dim() * 2,
                   warps * exchange_rows() * warp_output_stride() * 4);
  }

  /// An upper bound that the kernel asserts of its struct.
  constexpr int shared_bytes() const {
    if (prefill) return (tile_rows() + 2 * stages * slice) * head_dim * 2 + 1024;
    return (stages + 2 * wide_stages()) * (stage_bytes() + 16) + exchange_bytes() +
           8 * warps * rows + 32 * block_rows() + 432;
  }

  /// Of a part in the workspace.
  constexpr i64 part_bytes() const { return 4L * block_rows() * head_dim; }
};

/// Some rows of some heads of one sequence.
struct QueryTile {
  int sequence, first_token, first_head, first_row, rows;
};

/// Says what a slot of the workspace holds: part `part` of a tile's keys, or nothing if `parts` is
/// 0.
struct alignas(16) PartHeader {
  QueryTile tile;
  int part, parts;
};

/// The terms of the schedule. A slice costs 4, or more where its rows outlast its bytes. In the
/// prefill kernel a key costs 1.
struct Partition {
  int blocks;
  int head_tiles;   ///< Across a sequence's KV heads.
  int gap;          ///< The cost of changing tiles.
  int least_share;  ///< So that little work is not split finely.
  int whole_cost;   ///< A tile of no more than this is never split.
  float tolerated;  ///< The most shares that a block may get, if that spares all splits.
  double per_block;
};

struct Prefetching {
  int granules;  ///< For each block.
  Divisor head_tiles, sequences;
};

struct Params {
  TensorMap k_map, v_map;
  Batch batch;
  int sliding_window;
  bool aligned;  ///< The rows of q and out, to eight elements.
  Partition partition;
  Prefetching prefetching;
  Cache cache;
  View<4> q, out;  ///< [sequence, token, head, channel]
  View<3> lse;
  View<2> draft_mask;
  View<1> sinks;
  Factor q_scale, k_scale, v_scale, out_scale;
  float softmax_scale, soft_cap;
  PartHeader* headers;  ///< Two for each block, like the slots for parts.
  char* parts;          ///< [slot, row, channel]
  char* stats;          ///< [row, slot], since the merge reads all of a row's at once
  int box_keys;         ///< Of the prefill kernel's tensor maps.
};

PLAIT_INLINE Sequence sequence_of(Config c, const Params& p, int index) {
  return p.batch.sequence(c.ragged, index);
}

/// A constant where it can be, since much of the schedule then folds away.
PLAIT_INLINE int tokens_of(Config c, const Sequence& s) { return c.single ? 1 : s.tokens; }

}  // namespace plait::attention
