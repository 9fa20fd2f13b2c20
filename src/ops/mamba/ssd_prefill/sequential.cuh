// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x, token by token in fp32.
//
// For fp32 inputs, and any size or stride that the tensor-core kernels refuse. A block owns 16
// channels of one head of one sequence, so a long sequence fills the GPU along its channels. It
// stages 16 tokens at a time; 8 lanes share a channel, whose state stays in their registers.
#pragma once

#include "device/reduce.cuh"
#include "ops/common/prefill/sequential.cuh"
#include "ops/mamba/ssd_prefill/params.h"

namespace plait::ssd {

template <Config c>
struct SequentialMemory {
  struct Row {
    mamba::ExactDecay decay;
    float input;  ///< dt * x
    mamba::Readout readout;
  };

  typename prefill::SequentialRow<c>::Vector B[sequential_tile], C[sequential_tile];
  Row rows[sequential_tile][sequential_tile];
};

template <Config c>
PLAIT_INLINE void sequential(const Params& p) {
  static_assert(sizeof(SequentialMemory<c>) <= c.shared_bytes());
  auto& memory = shared<SequentialMemory<c>>();
  using Row = prefill::SequentialRow<c>;
  constexpr int width = Row::share * Row::lanes;
  Row row;
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  const float A = load_float<c.A>(p.A.at(row.head));
  const float dt_bias = load_float<c.dt_bias>(p.dt_bias.at(row.head));
  const float D = row.live ? load_float<c.D>(p.D.at(row.head, row.channel)) : 0;

  const auto stage = [&](int first, int length) {
#pragma unroll 4
    for (int item = thread_id(); item < length * width; item += c.threads()) {
      const int t = item / width;
      const int n = item % width;
      memory.B[t].value[n] =
          n < c.dstate ? load_float<c.input>(p.B.at(first + t, row.group, n)) : 0;
      memory.C[t].value[n] =
          n < c.dstate ? load_float<c.input>(p.C.at(first + t, row.group, n)) : 0;
    }
    for (int t = row.lane; t < length; t += Row::lanes) {
      const float dt = p.step_size(load_float<c.dt>(p.dt.at(first + t, row.head)), dt_bias);
      const float x = row.live ? load_float<c.input>(p.x.at(first + t, row.head, row.channel)) : 0;
      const float z = row.live ? load_float<c.z>(p.z.at(first + t, row.head, row.channel)) : 0;
      memory.rows[t][row.in_block] = {
          mamba::ExactDecay::of(A * dt),
          dt * x,
          {c.D == DType::none ? 0 : D * x, c.z == DType::none ? 1 : silu(z)}};
    }
  };
  row.run(p, [&](int first, int length) {
    stage(first, length);
    __syncthreads();
#pragma unroll 2
    for (int t = 0; t < length; ++t) {
      const auto operands = memory.rows[t][row.in_block];
      float sum = 0;
      row.for_columns([&](int i, int n) {
        row.state[i] = operands.decay.advance(row.state[i], operands.input * memory.B[t].value[n]);
        sum += row.state[i] * memory.C[t].value[n];
      });
      row.write(p, first + t, operands.readout(team_sum<Row::lanes>(sum)));
    }
    __syncthreads();
  });
}

}  // namespace plait::ssd
