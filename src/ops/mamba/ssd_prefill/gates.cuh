// A gate warp for each unit works out each chunk's decays.
#pragma once

#include "device/reduce.cuh"
#include "ops/common/prefill/ring.cuh"
#include "ops/mamba/ssd_prefill/params.h"

namespace plait::ssd {

/// A unit's gates for one chunk. Decays are in log2. Past the chunk's end, dt is 0.
struct Gates {
  struct alignas(16) Mixing {
    float sum[2];  ///< Of the log decays up to and including this token.
    float dt[2];
  };
  struct alignas(16) Scaling {
    float from_start[2];  ///< The decay from the chunk's start through this token.
    float to_end[2];      ///< dt, times the decay from this token to the chunk's end.
  };
  struct alignas(8) ToBlockEnd {
    float dt[2];  ///< Times the decay from this token to the end of its block of 16.
  };

  // Each has a pair of neighbouring tokens, as a lane holds them.
  Mixing mixing[tile_size / 2];
  Scaling scaling[tile_size / 2];
  ToBlockEnd to_block_end[tile_size / 2];
  alignas(16) float block_sums[4];  ///< `sum` at the end of each block.
  float log_decay, decay;           ///< Over the whole chunk.
};

template <auto c>
using RingMemory = prefill::RingMemory<c, Gates>;
template <auto c>
using Stage = prefill::Stage<c, Gates>;
using prefill::for_chunks;
using prefill::Segment;
using prefill::Unit;
using prefill::wait_for_BC;

/// A lane has two tokens of each chunk.
template <auto c>
PLAIT_INLINE void run_gate_warp(const Params& p, RingMemory<c>& memory, const Segment& segment,
                                int unit) {
  const int head = Unit<c>(unit).head;
  const int end = segment.sequence.first + segment.end;
  Stage<c> stage(memory);

  Pending<c.dt> raw[2];
  const auto fetch = [&](int token) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw[i].address = p.dt.at(lesser(token + 2 * lane_id() + i, end - 1), head);
      raw[i].fetch();
    }
  };
  if (segment.begin < segment.end) fetch(segment.sequence.first + segment.begin);
  const float A = load_float<c.A>(p.A.at(head)) * log2_e;
  const float dt_bias = load_float<c.dt_bias>(p.dt_bias.at(head));

  for_chunks<c>(p, segment, [&](int token, int length) {
    Gates::Mixing mixing;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = 2 * lane_id() + i < length;
      mixing.dt[i] = live ? p.step_size(raw[i].value(), dt_bias) : 0;
      mixing.sum[i] = live ? greater(A * mixing.dt[i], prefill::min_log2_decay) : 0;
    }
    fetch(token + length);
    // Neighbouring units share dt's lines, so between them they prefetch the even and odd tokens.
    const int ahead = token + 4 * tile_size + 2 * lane_id() + Unit<c>(unit).index % 2;
    Pending<c.dt>{p.dt.at(lesser(ahead, end - 1), head)}.prefetch();
    issue_loads_now();

    const float second = mixing.sum[1];
    mixing.sum[1] = inclusive_sum(mixing.sum[0] + second);
    mixing.sum[0] = mixing.sum[1] - second;
    const float total = __shfl_sync(whole_warp, mixing.sum[1], warp_size - 1);
    const float block_sum = __shfl_sync(whole_warp, mixing.sum[1], lane_id() | 7);
    Gates::Scaling scaling;
    Gates::ToBlockEnd to_block_end;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scaling.from_start[i] = power_of_2(mixing.sum[i]);
      to_block_end.dt[i] = power_of_2(block_sum - mixing.sum[i]) * mixing.dt[i];
      scaling.to_end[i] = power_of_2(total - mixing.sum[i]) * mixing.dt[i];
    }

    if (stage.phase() > 0) stage->empty.wait(stage.phase() - 1);
    Gates& gates = stage->gates[unit];
    gates.mixing[lane_id()] = mixing;
    gates.scaling[lane_id()] = scaling;
    gates.to_block_end[lane_id()] = to_block_end;
    if (lane_id() % 8 == 7) gates.block_sums[lane_id() / 8] = block_sum;
    if (lane_id() == warp_size - 1) {
      gates.log_decay = total;
      gates.decay = scaling.from_start[1];
    }
    stage->BC_full.arrive();
    stage.next();
  });
}

}  // namespace plait::ssd
