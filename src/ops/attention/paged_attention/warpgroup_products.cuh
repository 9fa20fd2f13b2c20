// A slice's two products on Hopper's wgmma, for tiles of 64 rows or more. A warpgroup multiplies 64
// rows by 64 keys, in panels.
#pragma once

#include "device/wgmma.cuh"
#include "ops/attention/paged_attention/queries.cuh"

namespace plait::attention {

template <Config c>
class WarpgroupProducts {
 public:
  PLAIT_INLINE WarpgroupProducts(const Shared<c>& shared, int member)
      : queries_(shared_address(shared.queries[member / 4 * 8])) {}

  /// After the wait for a stage. `by_threads` says that it was not filled by TMA.
  static PLAIT_INLINE void fence_stage(bool by_threads) {
    if (by_threads && c.wideners() == 0) Mma::fence_proxy_async();
  }

  PLAIT_INLINE void score(u32 stage, Scores<c>& scores) const {
    auto& product = reinterpret_cast<Accumulator&>(scores);
    Mma::begin();
    Mma::template multiply<Major::column, false>(product, panel(queries_, 0), panel(stage, 0));
#pragma unroll
    for (int i = 1; i < panels; ++i)
      Mma::template multiply<Major::column>(product, panel(queries_, i), panel(stage, i));
    Mma::commit();
    Mma::template wait<0>();
    Mma::pin(product);
  }

  PLAIT_INLINE void accumulate(u32 stage, const Scores<c>& weights, Outputs<c>& outputs) const {
    auto* sums = reinterpret_cast<Accumulator*>(outputs);
    Packed left = pack<c.operand()>(reinterpret_cast<const Accumulator&>(weights));
    const auto pin = [&] {
      Mma::pin(left);
#pragma unroll
      for (int i = 0; i < panels; ++i) Mma::pin(sums[i]);
    };
    pin();
    Mma::begin();
#pragma unroll
    for (int i = 0; i < panels; ++i)
      Mma::template multiply<Major::row>(sums[i], left, panel(stage, panels + i));
    Mma::commit();
    Mma::template wait<0>();
    pin();
  }

 private:
  using Mma = WarpgroupMma<c.operand()>;
  static constexpr int panels = c.head_dim / Panel::size;
  static_assert(c.slice == Panel::size && c.rows == 16 && c.heads == 1);

  static PLAIT_INLINE Panel panel(u32 first, int index) { return {first + index * Panel::bytes}; }

  // They stay in shared memory: CUDA 13.0's ptxas overwrites a left operand in registers that a
  // loop uses only in wgmma.
  u32 queries_;
};

}  // namespace plait::attention
