// Finding where a block's share starts. Every block sums all sequences' costs for itself, and each
// of its threads has a run of them.
#pragma once

#include "device/reduce.cuh"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

template <Config c>
class StartFinder {
 public:
  explicit PLAIT_INLINE StartFinder(const Params& p)
      : run_(static_cast<int>(ceil_div<u32>(p.batch.packing.sequences, c.threads()))),
        first_{thread_id() * run_, 0, 0, 0} {
    if (first_.index < p.batch.packing.sequences) first_ = sequence_of(c, p, first_.index);
  }

  /// Ends with a barrier for the whole block, after which `shared.start` holds the result.
  template <class Shared>
  PLAIT_INLINE void find(const Params& p, Shared& shared) const {
    const int sequences = p.batch.packing.sequences;
    const int end = lesser(first_.index + run_, sequences);
    CostTotals mine;
    if (first_.index < end) mine.add(c, sequence_cost(c, p, first_));
    i64 cost = mine.total;
#pragma unroll 1
    for (int i = first_.index + 1; i < end; ++i)
      mine.add(c, sequence_cost(c, p, sequence_of(c, p, i)));

    const i64 through_mine = sequences > 1 ? inclusive_sum(mine.total) : mine.total;
    i64 before = through_mine - mine.total;
    CostTotals all{__shfl_sync(whole_warp, through_mine, sequences > 1 ? warp_size - 1 : 0),
                   __reduce_min_sync(whole_warp, mine.min_cost),
                   __reduce_max_sync(whole_warp, mine.max_cost)};
    if (sequences > warp_size) {
      if (lane_id() == 0) shared.totals[warp_id()] = all;
      __syncthreads();
      all = {};
#pragma unroll
      for (int warp = 0; warp < c.all_warps(); ++warp) {
        if (warp == warp_id()) before += all.total;
        all.add(shared.totals[warp]);
      }
    }

    const Shares shares = shares_of(c, p, all);
    const i64 position = c.equal_parts ? shares.start_of(static_cast<int>(grid_across()))
                                       : grid_across() * shares.length;
    i64 skipped = position - before;
    if (thread_id() == 0 && position >= all.total) shared.start.sequence.index = sequences;
    if (skipped >= 0 && skipped < mine.total) {
      Sequence sequence = first_;
#pragma unroll 1
      while (skipped >= cost) {
        skipped -= cost;
        sequence = sequence_of(c, p, sequence.index + 1);
        cost = sequence_cost(c, p, sequence).total;
      }
      shared.start = {sequence, shares, skipped, all.total - position};
    }
    __syncthreads();
  }

 private:
  int run_;
  Sequence first_;
};

}  // namespace plait::attention
