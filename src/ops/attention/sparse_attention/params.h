// What host and device share: the kernels' compile-time Config and their run-time Params.
#pragma once

#include "ops/attention/runs.h"
#include "ops/attention/softmax_stats.h"

namespace plait::sparse {

using attention::no_page;
using attention::Sequence;

/// Each has a bit in a run's mask.
inline constexpr int max_tile_tokens = 16;

/// The runs that the bitmap of a union covers at once.
inline constexpr int window_runs = 1 << 17;

/// A row is one query head of one token. A block works on a tile: the rows of a few tokens that
/// share a KV head. It takes their keys a slice at a time.
struct Config {
  // From the call. An absent tensor has DType::none.
  DType query, cache, output, gate;
  int head_dim, value_dim;
  int group;      ///< Query heads to a KV head.
  bool ragged;    ///< cu_seqlens
  int alignment;  ///< Of the cache's rows, in bytes: 16 or one element.

  // From the plan.
  int warpgroups;  ///< Of consumers, with 64 rows each. One more produces.
  int slice;       ///< Keys: 32 or 64.
  int stages;      ///< Slices of K in their ring, and as many of V.
  bool wgmma;
  bool native_fp8;
  bool merging;  ///< The second kernel.

  PLAIT_FIELDS(query, cache, output, gate, head_dim, value_dim, group, ragged, alignment,
               warpgroups, slice, stages, wgmma, native_fp8, merging)

  constexpr int consumers() const { return 128 * warpgroups; }
  constexpr int threads() const { return consumers() + 128; }
  constexpr int blocks_per_sm() const { return merging ? 8 : 1; }
  constexpr int rows() const { return 64 * warpgroups; }

  /// What the tensor cores multiply. fp16 holds every 8-bit number exactly.
  constexpr DType operand() const { return cache == DType::bfloat16 ? cache : DType::float16; }
  /// In shared memory, rows are whole lines of 64 channels.
  constexpr int padded_keys() const { return round_up(head_dim, 64); }
  constexpr int padded_values() const { return round_up(value_dim, 64); }
  /// Padded, so that the rows that a warp writes together fall in different banks.
  constexpr int output_stride() const { return padded_values() + 8; }

  /// Before the list of runs. An upper bound that the kernel asserts of its struct.
  constexpr int fixed_shared_bytes() const {
    const int rings = stages * slice * 2 * (padded_keys() + padded_values());
    const int attending = rows() * 2 * padded_keys() + greater(rings, window_runs / 4);
    return greater(attending, rows() * 4 * output_stride()) + 8 * rows() + 1792;
  }
};

/// A unit is a tile for one KV head. Units fill the GPU in waves of `blocks`, and those of a last,
/// partial wave are each split by keys into `parts`, so that it fills the GPU too.
struct Split {
  int whole;      ///< Units that are not split. They come first.
  Divisor parts;  ///< For dividends up to 2^24.

  static constexpr Split of(int units, int blocks, int most_parts) {
    const int rest = units % blocks;
    const int parts = rest > 0 ? lesser(blocks / rest, most_parts) : 1;
    return {parts > 1 ? units - rest : units, {parts, ceil_div<u32>(1U << 31, parts), 31}};
  }
};

/// In the merge a lane takes up to this many parts, of eight channels of a row.
inline constexpr int parts_per_lane = 4;
inline constexpr int max_parts = 32 * parts_per_lane;

/// The logarithm of how many lanes share those channels.
PLAIT_INLINE int merging_lane_bits(int parts) { return bit_width((parts - 1) / parts_per_lane); }

struct Params {
  attention::RunBatch batch;
  View<3> runs;   ///< [sequence, token, rank]
  int run_bytes;  ///< 4 or 8.
  int top_k;
  attention::Cache cache;
  View<4> q, gate, out;  ///< [sequence, token, head, channel]
  attention::Factor q_scale, k_scale, v_scale;
  float softmax_scale;
  bool aligned;  ///< The rows of q, gate and out, to eight elements.

  // From the plan.
  attention::Tiling tiling;
  Divisor kv_heads;
  Divisor team;  ///< The warps that read one token's list.
  int blocks, most_parts;
  Split split;                     ///< If there are `tiling.tiles`.
  int list_capacity;               ///< A multiple of 8.
  float* parts;                    ///< [slot, row, channel]
  attention::SoftmaxStats* stats;  ///< [slot, row]

  /// A sequence's lists, as [token, rank].
  PLAIT_INLINE Indices runs_of(int sequence) const {
    return {{runs.at(sequence), {runs.stride[1], runs.stride[2]}}, run_bytes};
  }

  /// Turns q . k, in the stored types, into a logit.
  PLAIT_INLINE float logit_scale(int sequence, int kv_head) const {
    return softmax_scale * q_scale(sequence, kv_head) * k_scale(sequence, kv_head);
  }
};

}  // namespace plait::sparse
