// A slice's two products on Hopper's wgmma, for tiles of 64 rows or more.
//
// A warpgroup multiplies 64 rows by 64 keys. The right operand must be 16-bit and in shared memory,
// so the warpgroup first widens an 8-bit slice into panels of its own: V while it multiplies by K.
#pragma once

#include "device/wgmma.cuh"
#include "ops/attention/paged_attention/queries.cuh"

namespace plait::attention {

template <Config c>
class WarpgroupProducts {
 public:
  PLAIT_INLINE WarpgroupProducts(const Shared<c>& shared, int warp, int member)
      : group_(warp / 4),
        queries_(shared_address(shared.inputs.queries[member / 4 * 8])),
        widened_(shared_address(shared.inputs.widened) + group_ * 2 * panels * Panel::bytes) {}

  /// Calls `release()`, here or in `accumulate`, once it is done with the stage.
  template <class Release>
  PLAIT_INLINE void score(u32 stage, bool by_threads, Scores<c>& scores, Release release) {
    if (widens) {
      widen(stage, widened_);
      sync_warpgroup();
    } else if (by_threads) {
      Mma::share_writes();
    }
    auto& product = reinterpret_cast<Accumulator&>(scores);
    const u32 keys = widens ? widened_ : stage;
    Mma::begin();
    Mma::template multiply<Lie::transposed, false>(product, panel(queries_, 0), panel(keys, 0));
#pragma unroll
    for (int i = 1; i < panels; ++i)
      Mma::template multiply<Lie::transposed>(product, panel(queries_, i), panel(keys, i));
    Mma::commit();
    if (widens) {
      widen(stage + c.stage_bytes() / 2, panel(widened_, panels).address);
      release();
    }
    Mma::template wait<0>();
    Mma::pin(product);
  }

  template <class Release>
  PLAIT_INLINE void accumulate(u32 stage, const Scores<c>& weights, Outputs<c>& outputs,
                               Release release) {
    auto* sums = reinterpret_cast<Accumulator*>(outputs);
    const u32 values = widens ? panel(widened_, panels).address : stage + c.stage_bytes() / 2;
    Packed left = pack<c.operand()>(reinterpret_cast<const Accumulator&>(weights));
    const auto pin = [&] {
      Mma::pin(left);
#pragma unroll
      for (int i = 0; i < panels; ++i) Mma::pin(sums[i]);
    };
    if (widens) sync_warpgroup();
    pin();
    Mma::begin();
#pragma unroll
    for (int i = 0; i < panels; ++i)
      Mma::template multiply<Lie::upright>(sums[i], left, panel(values, i));
    Mma::commit();
    Mma::template wait<0>();
    pin();
    if (!widens) release();
  }

 private:
  using Mma = WarpgroupMma<c.operand()>;
  static constexpr bool widens = size_of(c.cache) == 1;
  static constexpr int panels = c.head_dim / Panel::size;
  static_assert(c.slice == Panel::size && c.rows == 16 && c.heads == 1 && c.warps == 8);

  static PLAIT_INLINE Panel panel(u32 first, int index) { return {first + index * Panel::bytes}; }

  // The two meetings of each slice also keep a warp from overwriting panels that another still
  // reads.
  PLAIT_INLINE void sync_warpgroup() const { sync_threads<warpgroup_size>(2 + group_); }

  // A warp takes a granule. Eight neighbouring lanes take the same chunk of eight keys.
  static PLAIT_INLINE void widen(u32 from, u32 to) {
    const u32 key = warp_id() % 4 * granule + lane_id() % granule;
    const u32 source = from + slice_offset<c>(key, lane_id() / granule);
    const u32 destination = Panel{to}.at(key, lane_id() / granule * 2);
    Chunk bytes[2 * panels];
#pragma unroll
    for (int i = 0; i < 2 * panels; ++i) bytes[i] = load_shared_chunk(source ^ i * 32);
#pragma unroll
    for (int i = 0; i < 4 * panels; ++i) {
      Chunk wide;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        bytes_to_float16<c.cache, false, c.native_fp8>(bytes[i / 2].word[i % 2 * 2 + j],
                                                       wide.word[2L * j], wide.word[2 * j + 1]);
      }
      store_shared_chunk((destination ^ (i / 2 % 2 * 4 + i % 2) * 16) + i / 4 * Panel::bytes, wide);
    }
    Mma::share_writes();
  }

  int group_;
  // They stay in shared memory: CUDA 13.0's assembler overwrites a left operand in registers that a
  // loop uses only in wgmma.
  u32 queries_;
  u32 widened_;
};

}  // namespace plait::attention
