// The ring of KDA's prepared chunks in shared memory (kda.cuh).
#pragma once

#include "device/barrier.cuh"
#include "ops/delta/gated_delta_rule_prefill/segment_state.cuh"

namespace plait::delta_prefill {

/// Some tokens by 64 channels of 16 bits, swizzled as a Panel is.
template <int tokens = kda_chunk>
struct Strip {
  alignas(128) char bytes[tokens][128];

  PLAIT_INLINE char* at(u32 token, u32 chunk) { return &bytes[token][(chunk ^ token % 8) * 16]; }
  PLAIT_INLINE u32 address(u32 token, u32 chunk) const {
    return Panel{shared_address(bytes)}.at(token, chunk);
  }
};

template <auto c>
struct KdaStage {
  Strip<> from_start[c.summary ? 1 : 2][c.panels()];  ///< K+, then Q+.
  Strip<> to_end[c.panels()];                         ///< K-
  Strip<> v[c.units];
  Chunk T[T_parts][warp_size];  ///< As rows for `ldmatrix`.
  Chunk M[warp_size];           ///< As each lane's right operand.
  /// Over the whole chunk. Of every 16 channels, a lane's two pairs are side by side.
  alignas(16) float decays[c.panels() * tile_size];
  alignas(8) float key_scales[kda_chunk];
  float query_scales[kda_chunk];
  Barrier full, empty;
};

/// Calls `chunk(packed position, length)` for each of the segment's chunks, and `keep` as `walk`
/// does.
template <auto c, class Chunk, class Keep>
PLAIT_INLINE void for_kda_chunks(const Params& p, const Segment& segment, Chunk chunk, Keep keep) {
  prefill::walk<!c.summary>(p, segment.sequence, segment.begin, segment.end, kda_chunk, chunk,
                            keep);
}

}  // namespace plait::delta_prefill
