// A tile's rows of q, on their way to being left operands of the tensor cores.
//
// Every team needs them all, so the block converts them once, into shared memory. There each eight
// rows are a run of 8 x 8 matrices; or for wgmma, each 64 are panels.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/panel.cuh"
#include "device/warp_mma.cuh"
#include "ops/attention/paged_attention/logits.cuh"
#include "ops/attention/paged_attention/ring.cuh"

namespace plait::attention {

/// A warp's rows come in bands of 16, and a lane has one or two rows of each.
template <Config c>
struct Rows {
  static constexpr int bands = ceil_div(c.rows, 16);
  static constexpr int of_lane = c.rows / 8;

  static PLAIT_INLINE int row(int r) { return 8 * r + lane_id() / 4; }

  template <class Visit>
  static PLAIT_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int r = 0; r < of_lane; ++r) visit(r);
  }
};

/// A lane's share of a warp's results: [band, eight keys, upper or lower eight rows, key].
template <Config c>
using Scores = float[Rows<c>::bands][c.slice / 8][2][2];

/// Likewise, by channels.
template <Config c>
using Outputs = float[Rows<c>::bands][c.padded_dim() / 8][2][2];

/// A sum may take its channels in any order, so on mma.sync a lane takes whole chunks of a key, and
/// the queries follow suit.
template <Config c>
struct KeyChunks {
  static constexpr int per_line = c.line_bytes() / 64;
  static constexpr int count = c.lines() * per_line;

  static PLAIT_INLINE int chunk(int i) {
    return (i / per_line * 4 + lane_id() % 4) * per_line + i % per_line;
  }
};

/// Eight rows, of which a lane has a quarter of one.
template <Config c>
class QueryRows {
 public:
  PLAIT_INLINE QueryRows(const char* row, bool aligned) {
    aligned ? load<true>(row) : load<false>(row);
  }

  /// As the block's `index`-th eight rows. Returns what turns the row's products into logits, which
  /// is positive whatever `scale` is.
  PLAIT_INLINE float stage(float scale, u32 queries, int index) const {
    const float factor = range_factor<c>(pairs_);
    const float signed_factor = scale < 0 ? -factor : factor;
#pragma unroll
    for (int i = 0; i < pairs / 4; ++i) {
      const Chunk eight = to_operand<c>(&pairs_[4 * i], signed_factor);
      if constexpr (c.warpgroups) {
        const Panel panel{queries +
                          (index / 8 * c.head_dim / Panel::size + eight_at(i) / 8) * Panel::bytes};
        store_shared_chunk(panel.at(index % 8 * 8 + lane_id() / 4, eight_at(i) % 8), eight);
      } else {
        auto* to = static_cast<u32*>(__cvta_shared_to_generic(queries)) +
                   (index * pairs + 4 * i) * i64{warp_size};
#pragma unroll
        for (int j = 0; j < 4; ++j) to[j * warp_size + lane_id()] = eight.word[j];
      }
    }
    if constexpr (c.warpgroups) fence_proxy_async();
    return logit_scale_of(scale, factor);
  }

 private:
  static constexpr int pairs = c.key_dim() / 8;

  // Which eight channels are a lane's i-th.
  static PLAIT_INLINE int eight_at(int i) {
    constexpr int per_chunk = 2 / size_of(c.cache);
    return KeyChunks<c>::chunk(i / per_chunk) * per_chunk + i % per_chunk;
  }

  template <bool aligned>
  PLAIT_INLINE void load(const char* row) {
    constexpr int size = size_of(c.query);
#pragma unroll
    for (int i = 0; i < pairs / 4; ++i) {
      const i64 channel = eight_at(i) * 8L;
      const bool live = c.key_dim() == c.head_dim || channel < c.head_dim;
      const Chunk chunk =
          load_chunk<(aligned ? 8 * size : size)>(row + channel * size, live ? 8 * size : 0);
      unpack_pairs<c.query>(chunk, &pairs_[4 * i]);
    }
  }

  u32 pairs_[pairs];
};

/// A warp's rows, once staged.
template <Config c>
class Queries {
 public:
  /// `staged` is where its first eight rows are.
  explicit PLAIT_INLINE Queries(const void* staged)
      : address_(shared_address(staged) + lane_id() / 16 * 128 + lane_id() % 8 * 16 +
                 (c.rows > 8 ? lane_id() / 8 % 2 * eight_rows : 0)) {
#pragma unroll
    for (int i = 0; i < kept && !c.shared_queries; ++i) kept_[i] = read(i / steps, i % steps);
  }

  /// A step is 16 channels. A band of only eight rows has them twice.
  PLAIT_INLINE Chunk operand(int band, int step) const {
    return c.shared_queries ? read(band, step) : kept_[(band * steps + step) % kept];
  }

 private:
  static constexpr int steps = c.key_dim() / 16;
  static constexpr int eight_rows = 8 * c.key_dim() * 2;
  static constexpr int kept = c.shared_queries ? 1 : Rows<c>::bands * steps;

  PLAIT_INLINE Chunk read(int band, int step) const {
    Chunk chunk;
    ldmatrix<false>(chunk.word, address_ + band * 2 * eight_rows + step * 256);
    return chunk;
  }

  u32 address_;
  Chunk kept_[kept];
};

}  // namespace plait::attention
