// A slice's two products on mma.sync. A warp works alone, and widens 8-bit numbers in its
// registers.
#pragma once

#include "ops/attention/paged_attention/queries.cuh"

namespace plait::attention {

template <Config c>
class WarpProducts {
 public:
  PLAIT_INLINE WarpProducts(const Shared<c>& shared, int member)
      : queries_(shared.queries[member * Rows<c>::of_lane]),
        key_address_(slice_offset<c>(lane_id() / 4, member % c.heads, KeyChunks<c>::chunk(0))),
        value_address_(slice_offset<c>(lane_id() % 16, member % c.heads, lane_id() / 16)) {}

  static PLAIT_INLINE void fence_stage(bool /*by_threads*/) {}

  PLAIT_INLINE void score(u32 stage, Scores<c>& scores) const {
    const u32 keys = stage + key_address_;
    constexpr int per_line = KeyChunks<c>::per_line;
    constexpr int steps = 4 / size_of(c.cache);  // In a chunk.
#pragma unroll
    for (int i = 0; i < KeyChunks<c>::count; ++i) {
      Chunk chunks[2 * granules];
#pragma unroll
      for (int n = 0; n < 2 * granules; ++n) {
        chunks[n] = load_shared_chunk((keys ^ i % per_line * 16) + n / 2 * c.granule_bytes() +
                                      i / per_line * c.line_stride() +
                                      n % 2 * 8 * c.line_bytes() * c.line_heads());
      }
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        Chunk q[bands];
#pragma unroll
        for (int band = 0; band < bands; ++band) q[band] = queries_.operand(band, i * steps + step);
#pragma unroll
        for (int n = 0; n < 2 * granules; ++n) {
          u32 low = chunks[n].word[2 * step % 4];
          u32 high = chunks[n].word[2 * step % 4 + 1];
          if constexpr (size_of(c.cache) == 1) {
            bytes_to_float16<c.cache, false, c.native_fp8>(chunks[n].word[step], low, high);
          }
#pragma unroll
          for (int band = 0; band < bands; ++band) {
            multiply_add<c.operand()>(scores[band][n][0], scores[band][n][1], q[band].word, low,
                                      high);
          }
        }
      }
    }
  }

  PLAIT_INLINE void accumulate(u32 stage, const Scores<c>& weights, Outputs<c>& outputs) const {
    const u32 values = stage + c.stage_bytes() / 2 + value_address_;
#pragma unroll
    for (int g = 0; g < granules; ++g) {
      u32 left[bands][4] = {};
      Rows<c>::for_each([&](int r) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float* pair = weights[r / 2][2 * g + n][r % 2];
          left[r / 2][2 * n + r % 2] = narrow<c.operand()>(pair[0], pair[1]);
        }
      });
      const auto add = [&](int n, u32 early_keys, u32 late_keys) {
#pragma unroll
        for (int band = 0; band < bands; ++band) {
          auto& output = outputs[band][n];
          multiply_add<c.operand()>(output[0], output[1], left[band], early_keys, late_keys);
        }
      };
#pragma unroll
      for (int span = 0; span < spans; ++span) {
        u32 words[2][2];
        ldmatrix<true>(words[0], span_address(values, g, span));
#pragma unroll
        for (int chunk = 0; chunk < 2; ++chunk) {
          if constexpr (size_of(c.cache) == 2) {
            add(2 * span + chunk, words[chunk][0], words[chunk][1]);
          } else {
            // Transposing in 16-bit units leaves two channels of two keys in each word.
            u32 even[2];
            u32 odd[2];
            bytes_to_float16<c.cache, true, c.native_fp8>(words[chunk][0], even[0], odd[0]);
            bytes_to_float16<c.cache, true, c.native_fp8>(words[chunk][1], even[1], odd[1]);
            add(4 * span + 2 * chunk, even[0], even[1]);
            add(4 * span + 2 * chunk + 1, odd[0], odd[1]);
          }
        }
      }
    }
  }

 private:
  static constexpr int bands = Rows<c>::bands;
  static constexpr int granules = c.slice / granule;
  static constexpr int spans = c.padded_dim() * size_of(c.cache) / 32;

  // Of 32 bytes of each key of a granule. Stepping along a line commutes with the swizzle.
  static PLAIT_INLINE u32 span_address(u32 first, int granule_index, int span) {
    constexpr int per_line = c.line_bytes() / 32;
    return (first ^ span % per_line * 32) + span / per_line * granule * c.line_bytes() +
           granule_index * c.granule_bytes();
  }

  Queries<c> queries_;
  u32 key_address_, value_address_;
};

}  // namespace plait::attention
