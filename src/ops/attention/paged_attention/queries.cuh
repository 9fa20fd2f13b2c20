// A warp's rows of q, as left operands of the tensor cores.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/attention/paged_attention/ring.cuh"

namespace plait::attention {

/// A warp's rows come in bands of 16, and a lane has one or two rows of each.
template <Config c>
struct Rows {
  static constexpr int bands = ceil_div(c.rows, 16);
  static constexpr int of_lane = c.rows / 8;

  static PLAIT_INLINE int row(int r) { return 8 * r + lane_id() / 4; }
};

template <Config c>
class Queries {
 public:
  /// Of a key's row, that a lane reads.
  static constexpr int chunks = c.lines() * c.line_bytes() / 64;
  /// Of 16 channels.
  static constexpr int steps = c.key_dim() / 16;

  /// A sum may take its channels in any order, so a lane takes whole chunks, of keys and queries alike.
  static PLAIT_INLINE int chunk_of(int i) {
    constexpr int per_line = c.line_bytes() / 64;
    return (i / per_line * 4 + lane_id() % 4) * per_line + i % per_line;
  }

  /// Reads rows `first_row` onwards of one of the tile's heads. Sets `scales`, which are positive,
  /// to what turns each row's products into logits.
  PLAIT_INLINE Queries(const Params& p, const Tile& tile, int head, int first_row, Chunk* desk,
                       float (&scales)[Rows<c>::of_lane])
      : desk_(desk + lane_id()) {
    u32 pairs[Rows<c>::of_lane][2 * steps];
    p.aligned ? load<true>(p, tile, head, first_row, pairs) : load<false>(p, tile, head, first_row, pairs);
    const float scale = logit_scale(p, tile.sequence, tile.first_head + head);
    Chunk operands[Rows<c>::bands][steps] = {};
#pragma unroll
    for (int r = 0; r < Rows<c>::of_lane; ++r) {
      const float factor = factor_of(pairs[r]);
      scales[r] = fmaxf(quotient(fabsf(scale), factor), 0x1p-120F);
      const float signed_factor = scale < 0 ? -factor : factor;
#pragma unroll
      for (int i = 0; i < 2 * steps; ++i) {
        operands[r / 2][i / 2].word[i % 2 * 2 + r % 2] =
            narrow<c.operand()>(widen<c.query>(pairs[r][i], 0) * signed_factor,
                                widen<c.query>(pairs[r][i], 1) * signed_factor);
      }
    }
#pragma unroll
    for (int i = 0; i < Rows<c>::bands * steps; ++i) {
      (c.shared_queries ? desk_[i * 32L] : kept_[i % kept]) = operands[i / steps][i % steps];
    }
  }

  PLAIT_INLINE Chunk operand(int band, int step) const {
    const int i = band * steps + step;
    return c.shared_queries ? desk_[i * 32L] : kept_[i % kept];
  }

 private:
  static constexpr int kept = c.shared_queries ? 1 : Rows<c>::bands * steps;

  template <bool aligned>
  static PLAIT_INLINE void load(const Params& p, const Tile& tile, int head, int first_row,
                                u32 (&pairs)[Rows<c>::of_lane][2 * steps]) {
    constexpr int size = size_of(c.query);
    constexpr int eights = 2 / size_of(c.cache);  // In a chunk of a key.
#pragma unroll
    for (int r = 0; r < Rows<c>::of_lane; ++r) {
      // Rows past the last repeat it, which spares each load a test.
      const int row = lesser(first_row + Rows<c>::row(r), tile.rows - 1);
      const auto [sequence, token, query_head] = place_of(c, tile, head, row);
      const char* address = p.q.at(sequence, token, query_head);
#pragma unroll
      for (int i = 0; i < chunks * eights; ++i) {
        const i64 channel = (chunk_of(i / eights) * eights + i % eights) * 8L;
        const bool live = c.key_dim() == c.head_dim || channel < c.head_dim;
        const Chunk chunk = load_chunk<aligned ? 8 * size : size>(address + channel * size, live ? 8 * size : 0);
#pragma unroll
        for (int j = 0; j < 4; ++j) pairs[r][4 * i + j] = chunk.word[j * size / 2] >> j * size % 2 * 16;
      }
    }
  }

  // bf16 has fewer digits than fp16 but more range. This power of 2 takes a row's largest element
  // to 2^14 or so, where fp16 holds exactly all that is within 2^-31 of it.
  static PLAIT_INLINE float factor_of(const u32 (&pairs)[2 * steps]) {
    if constexpr (c.query == DType::bfloat16 && c.operand() == DType::float16) {
      float largest = 0x1p-40F;
#pragma unroll
      for (const u32 pair : pairs) {
        largest =
            fmaxf(largest, fmaxf(fabsf(widen<c.query>(pair, 0)), fabsf(widen<c.query>(pair, 1))));
      }
      return float_of(((2 * 127 + 14U) << 23) - (bits_of(team_max<4>(largest)) & 0x7f800000U));
    }
    return 1;
  }

  Chunk* desk_;
  Chunk kept_[kept];
};

}  // namespace plait::attention
