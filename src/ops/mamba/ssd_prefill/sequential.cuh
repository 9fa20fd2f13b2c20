// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x, token by token in fp32.
//
// For fp32 inputs, and any size or stride that the tensor-core kernels refuse. A block owns 16
// channels of one head of one sequence, so a long sequence fills the GPU along its channels. It
// stages 16 tokens at a time; 8 lanes share a channel, whose state stays in their registers.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/mamba/ssd_prefill/params.h"
#include "ops/prefill/protocol.h"

namespace plait::ssd {

template <Config c>
struct SequentialMemory {
  struct Row {
    mamba::ExactDecay decay;
    float input;  ///< dt * x
    mamba::Readout readout;
  };

  float B[sequential_tile][round_up(c.dstate, 16)], C[sequential_tile][round_up(c.dstate, 16)];
  Row rows[sequential_tile][sequential_tile];
};

template <Config c>
PLAIT_INLINE void sequential(const Params& p) {
  static_assert(sizeof(SequentialMemory<c>) <= c.shared_bytes());
  constexpr int lanes = c.threads() / sequential_tile;
  constexpr int share = ceil_div(c.dstate, lanes);
  constexpr int parts = ceil_div(c.head_dim, sequential_tile);
  auto& memory = shared<SequentialMemory<c>>();
  const int head = static_cast<int>(grid_across() / parts);
  const int group = head / c.heads_per_group;
  const int row = thread_id() / lanes;
  const int lane = thread_id() % lanes;
  const int channel = static_cast<int>(grid_across() % parts) * sequential_tile + row;
  const bool live = channel < c.head_dim;

  for_dead_rows(p, grid_item(), [&](i64 token) {
    if (live && lane == 0) store_bits<c.input>(p.out.at(token, head, channel), 0);
  });
  if (grid_item() >= p.packing.sequences) return;
  const prefill::Sequence sequence = sequence_of(p, grid_item());
  if (!sequence.live) return;

  const auto for_elements = [&](char* slot, const Pool& pool, auto visit) {
    const i64* stride = pool.view.stride;
    char* first = slot + head * stride[1] + channel * stride[2];
#pragma unroll
    for (int i = 0; i < share; ++i) {
      if (live && i * lanes + lane < c.dstate) visit(i, first + (i * lanes + lane) * stride[3]);
    }
  };
  float state[share] = {};
  if constexpr (c.initial != DType::none) {
    if (sequence.initial != nullptr) {
      for_elements(sequence.initial, p.initial,
                   [&](int i, char* from) { state[i] = load_float<c.initial>(from); });
    }
  }
  const float A = load_float<c.A>(p.A.at(head));
  const float dt_bias = load_float<c.dt_bias>(p.dt_bias.at(head));
  const float D = live ? load_float<c.D>(p.D.at(head, channel)) : 0;

  const auto stage = [&](int first, int length) {
#pragma unroll 4
    for (int item = thread_id(); item < length * share * lanes; item += c.threads()) {
      const int t = item / (share * lanes);
      const int n = item % (share * lanes);
      memory.B[t][n] = n < c.dstate ? load_float<c.input>(p.B.at(first + t, group, n)) : 0;
      memory.C[t][n] = n < c.dstate ? load_float<c.input>(p.C.at(first + t, group, n)) : 0;
    }
    for (int t = lane; t < length; t += lanes) {
      const float dt = p.step_size(load_float<c.dt>(p.dt.at(first + t, head)), dt_bias);
      const float x = live ? load_float<c.input>(p.x.at(first + t, head, channel)) : 0;
      const float z = live ? load_float<c.z>(p.z.at(first + t, head, channel)) : 0;
      memory.rows[t][row] = {mamba::ExactDecay::of(A * dt),
                             dt * x,
                             {c.D == DType::none ? 0 : D * x, c.z == DType::none ? 1 : silu(z)}};
    }
  };
  const auto run = [&](int first, int length) {
    stage(first, length);
    __syncthreads();
#pragma unroll 2
    for (int t = 0; t < length; ++t) {
      const auto operands = memory.rows[t][row];
      float sum[1] = {};
#pragma unroll
      for (int i = 0; i < share; ++i) {
        state[i] = operands.decay.advance(state[i], operands.input * memory.B[t][i * lanes + lane]);
        sum[0] += state[i] * memory.C[t][i * lanes + lane];
      }
      team_sums<lanes>(sum, [&](int /*index*/, float total) {
        if (live) store_float<c.input>(p.out.at(first + t, head, channel), operands.readout(total));
      });
    }
    __syncthreads();
  };
  walk(p, sequence, 0, sequence.length, sequential_tile, run, [&](char* slot, const Pool& pool) {
    if constexpr (c.kept != DType::none) {
      for_elements(slot, pool, [&](int i, char* to) { store_float<c.kept>(to, state[i]); });
    }
  });
}

}  // namespace plait::ssd
