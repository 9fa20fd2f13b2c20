// A warp's running softmax over the slices that it takes: scores, weights and outputs never leave
// its registers.
#pragma once

#include "device/warp_mma.cuh"
#include "ops/attention/paged_attention/queries.cuh"

namespace plait::attention {

template <Config c>
class RunningSoftmax {
 public:
  /// For one `member` of a team, once the queries are staged.
  PLAIT_INLINE RunningSoftmax(const Piece& piece, const Shared<c>& shared, int member)
      : queries_(shared.queries[member * Rows<c>::of_lane]),
        first_row_(piece.label.tile.first_row + member / c.heads * c.rows),
        key_address_(member % c.heads * head_bytes<c> +
                     granule_offset<c>(lane_id() / 4, KeyChunks<c>::chunk(0))),
        value_address_(member % c.heads * head_bytes<c> +
                       granule_offset<c>(lane_id() % 16, lane_id() / 16)),
        rows_(&shared.rows[member * c.rows]) {
    for_rows([&](int r) {
      weights_[r] = {no_level, 0};
      scales_[r] = rows_[Rows<c>::row(r)].logit_scale;
    });
  }

  /// Takes the slice that starts at `first_key`, from the ring's `stage`.
  PLAIT_INLINE void take(const Params& p, const Piece& piece, int first_key, u32 stage) {
    Scores scores = {};
    score(stage + key_address_, scores);
    if constexpr (c.capped) {
      const float steepness = quotient(2 * log2_e, p.soft_cap);
      for_scores(scores, [&](int r, int /*key*/, float& score) {
        score = 1 - quotient(2, power_of_2(score * scales_[r] * steepness) + 1);  // tanh
      });
    }
    if (!piece.sight.all.cover(first_key, c.slice)) {
      Sight sights[rows];
      for_rows([&](int r) {
        sights[r] = sight_of(c, p, piece.sequence, token_at(r), rows_[Rows<c>::row(r)].mask);
      });
      for_scores(scores, [&](int r, int key, float& score) {
        if (!sights[r].sees(c, first_key + key)) score = -infinity();
      });
    }
    raise_levels(p, scores);
    for_scores(scores, [&](int r, int /*key*/, float& score) {
      score = power_of_2(fmaf(score, slope(p, r), -weights_[r].level));
      weights_[r].sum += score;
    });
    accumulate(stage + c.stage_bytes() / 2 + value_address_, scores);
  }

  PLAIT_INLINE void publish_weights(Weight* to) const {
    for_rows([&](int r) {
      const Weight weight{weights_[r].level, team_sum<4>(weights_[r].sum)};
      if (lane_id() % 4 == 0) to[Rows<c>::row(r)] = weight;
    });
  }

  /// Writes `c.columns` channels of a band's rows, from `first_channel`.
  PLAIT_INLINE void publish_outputs(int band, int first_channel,
                                    float (*to)[c.desk_width()]) const {
    struct alignas(8) Pair {
      float low, high;
    };
#pragma unroll
    for (int half = 0; half < c.exchange_rows() / 8; ++half) {
      float* row = to[Rows<c>::row(half)];
#pragma unroll
      for (int n = 0; n < c.columns / 8 && first_channel + 8 * n < c.padded_dim(); n += 2) {
        const float* first = outputs_[band][first_channel / 8 + n][half];
        const float* second = outputs_[band][first_channel / 8 + n + 1][half];
        if constexpr (size_of(c.cache) ==
                      1) {  // The two hold the even channels of 16, and the odd.
          reinterpret_cast<Channels*>(row)[2 * n + lane_id() % 4] = {first[0], second[0], first[1],
                                                                     second[1]};
        } else {
          reinterpret_cast<Pair*>(row)[4 * n + lane_id() % 4] = {first[0], first[1]};
          reinterpret_cast<Pair*>(row)[4 * n + 4 + lane_id() % 4] = {second[0], second[1]};
        }
      }
    }
  }

 private:
  static constexpr int bands = Rows<c>::bands;
  static constexpr int rows = Rows<c>::of_lane;
  static constexpr int granules = c.slice / granule;
  static constexpr int spans = c.padded_dim() * size_of(c.cache) / 32;

  // [band, eight keys, upper or lower eight rows, key]
  using Scores = float[bands][2 * granules][2][2];

  PLAIT_INLINE int token_at(int r) const { return token_of(c, first_row_ + Rows<c>::row(r)); }

  // What turns a score into a logit in base 2.
  PLAIT_INLINE float slope(const Params& p, int r) const {
    return (c.capped ? p.soft_cap : scales_[r]) * log2_e;
  }

  template <class Visit>
  static PLAIT_INLINE void for_rows(Visit visit) {
#pragma unroll
    for (int r = 0; r < rows; ++r) visit(r);
  }

  template <class Visit>
  static PLAIT_INLINE void for_scores(Scores& scores, Visit visit) {
    for_rows([&](int r) {
#pragma unroll
      for (int i = 0; i < 4 * granules; ++i) {
        visit(r, i / 2 * 8 + lane_id() % 4 * 2 + i % 2, scores[r / 2][i / 2][r % 2][i % 2]);
      }
    });
  }

  // Of 32 bytes of each key of a granule. Stepping along a line commutes with the swizzle.
  static PLAIT_INLINE u32 span_address(u32 first, int granule_index, int span) {
    constexpr int per_line = c.line_bytes() / 32;
    return (first ^ span % per_line * 32) + span / per_line * granule * c.line_bytes() +
           granule_index * c.granule_bytes();
  }

  PLAIT_INLINE void score(u32 keys, Scores& scores) const {
    constexpr int per_line = KeyChunks<c>::per_line;
    constexpr int steps = 4 / size_of(c.cache);  // In a chunk.
#pragma unroll
    for (int i = 0; i < KeyChunks<c>::count; ++i) {
      Chunk chunks[2 * granules];
#pragma unroll
      for (int n = 0; n < 2 * granules; ++n) {
        chunks[n] = load_shared_chunk((keys ^ i % per_line * 16) + n / 2 * c.granule_bytes() +
                                      (i / per_line * granule + n % 2 * 8) * c.line_bytes());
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

  // A row's level need not follow its largest logit, so it seldom moves: a new one gives that logit
  // the weight 2^7, and stands until a weight would pass 2^15. Weights then fit fp16, and keep all
  // their digits down to 2^-21 of the largest.
  PLAIT_INLINE void raise_levels(const Params& p, Scores& scores) {
    float largest[rows];
    for_rows([&](int r) { largest[r] = -infinity(); });
    for_scores(scores,
               [&](int r, int /*key*/, float score) { largest[r] = fmaxf(largest[r], score); });
    bool passed = false;
    for_rows([&](int r) { passed |= fmaf(largest[r], slope(p, r), -weights_[r].level) > 15; });
    if (!__any_sync(whole_warp, passed)) return;

    for_rows([&](int r) {
      const float level = fmaxf(weights_[r].level, fmaf(team_max<4>(largest[r]), slope(p, r), -7));
      const float shrink = power_of_2(weights_[r].level - level);
      weights_[r] = {level, weights_[r].sum * shrink};
#pragma unroll
      for (auto& output : outputs_[r / 2]) {
        output[r % 2][0] *= shrink;
        output[r % 2][1] *= shrink;
      }
    });
  }

  PLAIT_INLINE void accumulate(u32 values, const Scores& weights) {
#pragma unroll
    for (int g = 0; g < granules; ++g) {
      u32 left[bands][4] = {};
      for_rows([&](int r) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float* pair = weights[r / 2][2 * g + n][r % 2];
          left[r / 2][2 * n + r % 2] = narrow<c.operand()>(pair[0], pair[1]);
        }
      });
      const auto add = [&](int n, u32 early_keys, u32 late_keys) {
#pragma unroll
        for (int band = 0; band < bands; ++band) {
          auto& output = outputs_[band][n];
          multiply_add<c.operand()>(output[0], output[1], left[band], early_keys, late_keys);
        }
      };
#pragma unroll
      for (int span = 0; span < spans; ++span) {
        u32 words[2][2];
        load_block<true>(words[0], span_address(values, g, span));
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

  float scales_[rows];
  Queries<c> queries_;
  int first_row_;
  u32 key_address_, value_address_;
  const typename Shared<c>::Row* rows_;
  Weight weights_[rows];
  float outputs_[bands][c.padded_dim() / 8][2][2] = {};
};

}  // namespace plait::attention
