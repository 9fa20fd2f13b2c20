// The gate warp works out each chunk's decays and betas. A lane has two of its tokens.
#pragma once

#include "device/reduce.cuh"
#include "ops/common/prefill/ring.cuh"
#include "ops/delta/gated_delta_rule_prefill/segment_state.cuh"
#include "ops/delta/gates.cuh"

namespace plait::delta_prefill {

/// One chunk's. Decays are in log2. Past the chunk's end, alpha is 1 and beta 0.
struct Gates {
  /// A pair of neighbouring tokens, as a lane holds them.
  struct alignas(16) Tokens {
    float sum[2];   ///< Of the log decays up to and including this token.
    float beta[2];  ///< The solver multiplies it by the scale of k.
  };

  static constexpr int solved_bytes = 3 * tile_size * 4;

  Tokens tokens[tile_size / 2];
  // From the solver.
  alignas(8) float k_factor[tile_size];  ///< exp(g), times the scale of k.
  alignas(8) float q_factor[tile_size];  ///< The same, for q.
  alignas(8) float to_end[tile_size];    ///< exp(g(last) - g), times beta and the scale of k.
  float log_decay, decay;                ///< Over the whole chunk.
};

/// The values beside a lane's pair `i` of an accumulator whose columns are tokens.
struct alignas(8) Pair {
  float value[2];

  static PLAIT_INLINE Pair at(const float* by_token, int i) {
    return *reinterpret_cast<const Pair*>(by_token + Fragment::column(i));
  }
};

template <auto c>
using RingMemory = prefill::RingMemory<c, Gates>;
template <auto c>
using Stage = prefill::Stage<c, Gates>;

/// Where the T and M of a block's chunks go, in turn.
template <Config c>
struct Solved {
  char panels[c.solved_buffers()][c.solved_panels()][Panel::bytes];

  PLAIT_INLINE Panel matrix(u32 chunk, int index) const {
    return {shared_address(panels) +
            (chunk % c.solved_buffers() * c.solved_panels() + index) * Panel::bytes};
  }
};

template <Config c>
PLAIT_INLINE u32 count_chunks(const Params& p, const Segment& segment) {
  u32 chunks = 0;
  prefill::for_chunks<c>(p, segment, [&](int /*token*/, int /*length*/) { ++chunks; });
  return chunks;
}

template <auto c>
PLAIT_INLINE void run_gate_warp(const Params& p, RingMemory<c>& memory, const Segment& segment) {
  const int head = prefill::Unit<c>(0).head;
  const int end = segment.sequence.first + segment.end;
  Stage<c> stage(memory);

  Pending<c.gates.decay> decays[2];
  Pending<c.gates.beta> betas[2];
  const char* head_decays = p.gates.decay.at(0, 0, head);
  const char* head_betas = p.gates.beta.at(0, 0, head);
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 token = lesser(first + 2 * lane_id() + i, end - 1);
      decays[i].address = head_decays + token * p.gates.decay.stride[1];
      betas[i].address = head_betas + token * p.gates.beta.stride[1];
      decays[i].fetch();
      betas[i].fetch();
    }
  };
  if (segment.begin < segment.end) fetch(segment.sequence.first + segment.begin);
  const float A_log = load_float<c.gates.A_log>(p.gates.A_log.at(head));
  const float dt_bias = load_float<c.gates.dt_bias>(p.gates.dt_bias.at(head));

  prefill::for_chunks<c>(p, segment, [&](int token, int length) {
    float sum[2];
    float beta[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = 2 * lane_id() + i < length;
      const float log_alpha = p.gates.log_alpha(c.gates, decays[i].value(), A_log, dt_bias);
      sum[i] = live ? greater(log_alpha * log2_e, prefill::min_log2_decay) : 0;
      beta[i] = live ? p.gates.beta_of(c.gates, betas[i].value()) : 0;
    }
    fetch(token + length);
    issue_loads_now();
    const float second = sum[1];
    sum[1] = inclusive_sum(sum[0] + second);
    sum[0] = sum[1] - second;

    if (stage.phase() > 0) stage->empty.wait(stage.phase() - 1);
    Gates& gates = stage->gates[0];
    gates.tokens[lane_id()] = {{sum[0], sum[1]}, {beta[0], beta[1]}};
    if (lane_id() == warp_size - 1) {
      gates.log_decay = sum[1];
      gates.decay = power_of_2(sum[1]);
    }
    stage->BC_full.arrive();
    stage.next();
  });
}

}  // namespace plait::delta_prefill
