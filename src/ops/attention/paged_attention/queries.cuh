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
  /// Of 16 channels.
  static constexpr int steps = c.padded_dim() / 16;

  /// Reads rows `first_row` onwards of one of the tile's heads. Sets `scales`, which are positive,
  /// to what turns each row's products into logits.
  PLAIT_INLINE Queries(const Params& p, const Tile& tile, int head, int first_row, Chunk* desk,
                       float (&scales)[Rows<c>::of_lane])
      : desk_(desk + lane_id()) {
    u32 pairs[Rows<c>::of_lane][2 * steps];
    p.aligned ? load<2>(p, tile, head, first_row, pairs) : load<1>(p, tile, head, first_row, pairs);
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

  // A lane reads four neighbouring channels of an 8-bit key at once, so its queries follow suit.
  static PLAIT_INLINE int channel_of(int pair) {
    const int lane = lane_id() % 4;
    return pair / 2 * 16 +
           (size_of(c.cache) == 1 ? 4 * lane + pair % 2 * 2 : pair % 2 * 8 + 2 * lane);
  }

  template <int elements>
  static PLAIT_INLINE void load(const Params& p, const Tile& tile, int head, int first_row,
                                u32 (&pairs)[Rows<c>::of_lane][2 * steps]) {
    constexpr int size = size_of(c.query);
#pragma unroll
    for (int r = 0; r < Rows<c>::of_lane; ++r) {
      // Rows past the last repeat it, which spares each load a test.
      const int row = lesser(first_row + Rows<c>::row(r), tile.rows - 1);
      const auto [sequence, token, query_head] = place_of(c, tile, head, row);
      const char* address = p.q.at(sequence, token, query_head) + channel_of(0) * size;
#pragma unroll
      for (int i = 0; i < 2 * steps; ++i) {
        const bool live = c.padded_dim() == c.head_dim || channel_of(i) < c.head_dim;
        const int offset = (channel_of(i) - channel_of(0)) * size;
        pairs[r][i] = load_chunk<elements * size>(address + offset, live ? 2 * size : 0).word[0];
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
