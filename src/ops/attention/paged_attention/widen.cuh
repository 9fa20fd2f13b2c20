// The warps that widen an 8-bit cache for wgmma, whose right operand must be 16-bit and in shared
// memory. They take every slice from the ring in turn, a granule each, and pass it on through a
// second.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/panel.cuh"
#include "ops/attention/paged_attention/ring.cuh"

namespace plait::attention {

template <Config c>
class Widener {
 public:
  /// Eight neighbouring lanes take the same chunk of eight keys, which spares the banks.
  PLAIT_INLINE Widener(Shared<c>& shared, int warp)
      : shared_(shared),
        source_(slice_offset<c>(warp * granule + lane_id() % granule, 0, lane_id() / granule)),
        destination_(Panel{0}.at(warp * granule + lane_id() % granule, lane_id() / granule * 2)) {}

  PLAIT_INLINE void widen(const Piece& piece) {
#pragma unroll 1
    for (int slice = piece.slices.first; slice < piece.slices.end; ++slice) {
      Chunk bytes[2][chunks];
      shared_.stored.full[from_.stage].wait(from_.phase);
      const u32 source = shared_address(shared_.stages[from_.stage]) + source_;
#pragma unroll
      for (int i = 0; i < 2 * chunks; ++i) {
        bytes[i / chunks][i % chunks] =
            load_shared_chunk((source ^ i % chunks * 32) + i / chunks * c.stage_bytes() / 2);
      }
      if (to_.phase > 0) shared_.widened.empty[to_.stage].wait(to_.phase - 1);
      const u32 destination =
          shared_address(shared_.stages[c.stages + 2 * to_.stage]) + destination_;
      store(destination, bytes[0]);
      store(destination + c.stage_bytes(), bytes[1]);
      shared_.stored.empty[from_.stage].arrive(c.warps / c.wideners());
      fence_proxy_async();
      shared_.widened.full[to_.stage].arrive();
      from_.advance(1);
      to_.advance(1);
    }
  }

 private:
  /// Of a key, for each lane.
  static constexpr int chunks = c.head_dim / 32;

  static PLAIT_INLINE void store(u32 to, const Chunk (&bytes)[chunks]) {
#pragma unroll
    for (int i = 0; i < 2 * chunks; ++i) {
      const u32* words = bytes[i / 2].word + i % 2 * 2L;
      Chunk wide;
      bytes_to_float16<c.cache, false, c.native_fp8>(words[0], wide.word[0], wide.word[1]);
      bytes_to_float16<c.cache, false, c.native_fp8>(words[1], wide.word[2], wide.word[3]);
      store_shared_chunk((to ^ (i / 2 % 2 * 4 + i % 2) * 16) + i / 4 * Panel::bytes, wide);
    }
  }

  Shared<c>& shared_;
  u32 source_, destination_;
  PipelineState<c.stages> from_{0};
  PipelineState<c.wide_stages()> to_{0};
};

}  // namespace plait::attention
