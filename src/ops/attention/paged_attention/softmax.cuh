// A warp's online softmax over the slices that it takes: scores, weights and outputs never leave
// its registers.
#pragma once

#include "ops/attention/paged_attention/warp_products.cuh"
#include "ops/attention/paged_attention/warpgroup_products.cuh"

namespace plait::attention {

template <Config c>
PLAIT_INLINE auto products_for(const Shared<c>& shared, int member) {
  if constexpr (c.warpgroups) {
    return WarpgroupProducts<c>(shared, member);
  } else {
    return WarpProducts<c>(shared, member);
  }
}

template <Config c>
class OnlineSoftmax {
 public:
  /// For one `member` of a team, once the queries are staged.
  PLAIT_INLINE OnlineSoftmax(const Piece& piece, const Shared<c>& shared, int member)
      : products_(products_for(shared, member)),
        first_row_(piece.header.tile.first_row + member / c.heads * c.rows),
        rows_(&shared.rows[member * c.rows]) {
    Rows<c>::for_each([&](int r) {
      stats_[r] = {empty_shift, 0};
      scales_[r] = rows_[Rows<c>::row(r)].logit_scale;
    });
  }

  /// Takes the slice that starts at `first_key` from the ring's `stage`. The two calls come after
  /// the last use of its keys, and before the first of its values.
  template <class After, class Before>
  PLAIT_INLINE void take(const Params& p, const Piece& piece, int first_key, u32 stage,
                         After after_keys, Before before_values) {
    Scores<c> scores = {};
    const bool by_threads = !c.bulk || !piece.mask.any.cover(first_key, c.slice);
    products_.fence_stage(by_threads);
    products_.score(stage, scores);
    after_keys();
    if constexpr (c.capped) {
      for_scores(scores, [&](int r, int /*key*/, float& score) {
        score = capped<c>(p, score * scales_[r]);
      });
    }
    if (!piece.mask.all.cover(first_key, c.slice)) {
      RowMask masks[rows];
      Rows<c>::for_each([&](int r) {
        masks[r] = row_mask_of(c, p, piece.sequence, token_at(r), rows_[Rows<c>::row(r)].mask);
      });
      for_scores(scores, [&](int r, int key, float& score) {
        if (!masks[r].sees(c, first_key + key)) score = -infinity();
      });
    }
    update_shifts(p, scores);
    for_scores(scores, [&](int r, int /*key*/, float& score) {
      score = power_of_2(fmaf(score, log2_scale(p, r), -stats_[r].shift));
      stats_[r].sum += score;
    });
    before_values();
    if (c.separate_kv()) products_.fence_stage(by_threads);
    products_.accumulate(stage, scores, outputs_);
  }

  PLAIT_INLINE void store_stats(SoftmaxStats* to) const {
    Rows<c>::for_each([&](int r) {
      const SoftmaxStats stats{stats_[r].shift, team_sum<4>(stats_[r].sum)};
      if (lane_id() % 4 == 0) to[Rows<c>::row(r)] = stats;
    });
  }

  /// Writes `c.columns` channels of a band's rows, from `first_channel`.
  PLAIT_INLINE void store_outputs(int band, int first_channel,
                                  float (*to)[c.warp_output_stride()]) const {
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
        if constexpr (c.interleaves()) {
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
  static constexpr int rows = Rows<c>::of_lane;

  PLAIT_INLINE int token_at(int r) const { return token_of(c, first_row_ + Rows<c>::row(r)); }

  PLAIT_INLINE float log2_scale(const Params& p, int r) const {
    return log2_scale_of<c>(p, scales_[r]);
  }

  template <class Visit>
  static PLAIT_INLINE void for_scores(Scores<c>& scores, Visit visit) {
    Rows<c>::for_each([&](int r) {
#pragma unroll
      for (int i = 0; i < c.slice / 4; ++i) {
        visit(r, i / 2 * 8 + lane_id() % 4 * 2 + i % 2, scores[r / 2][i / 2][r % 2][i % 2]);
      }
    });
  }

  PLAIT_INLINE void update_shifts(const Params& p, Scores<c>& scores) {
    float largest[rows];
    Rows<c>::for_each([&](int r) { largest[r] = -infinity(); });
    for_scores(scores,
               [&](int r, int /*key*/, float score) { largest[r] = fmaxf(largest[r], score); });
    bool passed = false;
    Rows<c>::for_each([&](int r) {
      passed |= fmaf(largest[r], log2_scale(p, r), -stats_[r].shift) > largest_log2_weight;
    });
    if (!__any_sync(whole_warp, passed)) return;

    Rows<c>::for_each([&](int r) {
      const float shift = fmaxf(
          stats_[r].shift, fmaf(team_max<4>(largest[r]), log2_scale(p, r), -fresh_log2_weight));
      const float rescale = power_of_2(stats_[r].shift - shift);
      stats_[r] = {shift, stats_[r].sum * rescale};
#pragma unroll
      for (auto& output : outputs_[r / 2]) {
        output[r % 2][0] *= rescale;
        output[r % 2][1] *= rescale;
      }
    });
  }

  float scales_[rows];
  decltype(products_for(shared<Shared<c>>(), 0)) products_;
  int first_row_;
  const typename Shared<c>::Row* rows_;
  SoftmaxStats stats_[rows];
  Outputs<c> outputs_ = {};
};

}  // namespace plait::attention
