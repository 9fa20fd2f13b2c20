// The warpgroup that makes the scores C * B^T, and from them each unit's M[q, k], the weight of
// token k's x in token q's y.
//
// A warp has 16 queries, and takes the keys in blocks of 16. In a block before its own, the decay
// splits at the block's end into a factor for the key and one for the query. Neither can overflow,
// and only the block on the diagonal needs an exp for each element.
#pragma once

#include "device/mma.cuh"
#include "ops/mamba/ssd_prefill/gates.cuh"

namespace plait::ssd {

template <auto c, class Mma>
PLAIT_INLINE void store_M(const Stage<c>& stage, Accumulator& scores) {
  const int own_block = __shfl_sync(whole_warp, warp_id() % 4, 0);
  const auto store = [&](int unit, int block, auto weighted) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = narrow<c.input>(weighted(4 * block + i, 0), weighted(4 * block + i, 1));
    }
    Mma::template store_block<Major::row>(stage.matrix(unit), block, words);
  };

  // What does not depend on the scores is done while the tensor cores work on them.
  float diagonal[c.units][4][2];
  float to_query[c.units][3][2];
#pragma unroll
  for (int unit = 0; unit < c.units; ++unit) {
    const Gates& gates = stage->gates[unit];
    const auto sum_at = [&](int token) { return gates.mixing[token / 2].sum[token % 2]; };
    const float queries[2] = {sum_at(Fragment::row(0)), sum_at(Fragment::row(1))};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Gates::Mixing keys = gates.mixing[(Fragment::first_row() + Fragment::column(i)) / 2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool visible = Fragment::column(i) + j <= Fragment::row(i) - Fragment::first_row();
        const float weight = power_of_2(queries[i % 2] - keys.sum[j]) * keys.dt[j];
        diagonal[unit][i][j] = visible ? weight : 0;
      }
    }
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      to_query[unit][block][0] = power_of_2(queries[0] - gates.block_sums[block]);
      to_query[unit][block][1] = power_of_2(queries[1] - gates.block_sums[block]);
    }
  }
  Mma::template wait<0>();
  Mma::pin(scores);

#pragma unroll
  for (int block = 0; block < 4; ++block) {
    if (block < 3 && block < own_block) {
#pragma unroll
      for (int unit = 0; unit < c.units; ++unit) {
        store(unit, block, [&](int i, int j) {
          const float from_key = stage->gates[unit].to_block_end[Fragment::column(i) / 2].dt[j];
          return scores.value[i][j] * from_key * to_query[unit][block % 3][i % 2];
        });
      }
    } else if (block == own_block) {
#pragma unroll
      for (int unit = 0; unit < c.units; ++unit) {
        store(unit, block,
              [&](int i, int j) { return scores.value[i][j] * diagonal[unit][i % 4][j]; });
      }
    } else if (stage.phase() == 0) {  // Nothing else ever writes these zeros.
#pragma unroll
      for (int unit = 0; unit < c.units; ++unit)
        store(unit, block, [](int /*i*/, int /*j*/) { return 0.0F; });
    }
  }
}

template <auto c, class Mma>
PLAIT_INLINE void run_scores(const Params& p, RingMemory<c>& memory, const Segment& segment) {
  Stage<c> stage(memory);
  for_chunks<c>(p, segment, [&](int /*token*/, int length) {
    wait_for_BC<c, Mma>(stage, length < tile_size);
    Accumulator scores;
    Mma::begin();
    Mma::template multiply<Major::column, false>(scores, stage.C(0), stage.B(0));
#pragma unroll
    for (int i = 1; i < c.panels(); ++i) {
      Mma::template multiply<Major::column>(scores, stage.C(i), stage.B(i));
    }
    Mma::commit();
    store_M<c, Mma>(stage, scores);
    Mma::fence_proxy_async();
    stage->matrices_full.arrive();
    stage.next();
  });
}

}  // namespace plait::ssd
