// S = S * alpha;  u = beta * (v - S . k);  S += u * k^T;  o = S . (scale * q), token by token.
//
// In fp32, for KDA, fp32 inputs, and any size or stride that the tensor-core kernels refuse. A
// block owns 16 rows of one head of one sequence, so a long sequence fills the GPU along its rows.
// It stages 16 tokens at a time; 8 lanes share a row, whose state stays in their registers.
#pragma once

#include "device/reduce.cuh"
#include "ops/common/prefill/sequential.cuh"
#include "ops/delta/gated_delta_rule_prefill/params.h"
#include "ops/delta/gates.cuh"

namespace plait::delta_prefill {

template <Config c>
struct SequentialMemory {
  using Vector = typename prefill::SequentialRow<c>::Vector;

  Vector k[sequential_tile], q[sequential_tile];
  Vector alpha_minus_1[sequential_tile];  ///< In element 0 alone unless it is per channel.
  float v[sequential_tile][sequential_tile], beta[sequential_tile];
};

// A team of lanes stages a token, and so has the sums for its norms.
template <Config c, class Row>
PLAIT_INLINE void stage_token(const Params& p, const Row& row, int token, bool live,
                              SequentialMemory<c>& memory) {
  const int t = row.in_block;
  Pending<c.input> k[Row::share];
  Pending<c.input> q[Row::share];
  delta::PendingDecay<c.gates> decays[c.gates.per_channel ? Row::share : 1];
  Pending<c.gates.beta> beta{p.gates.beta.at(0, token, row.head)};
  row.for_columns([&](int i, int n) {
    k[i].address = p.B.at(token, row.group, n);
    q[i].address = p.C.at(token, row.group, n);
    if (!live || n >= c.dstate) return;
    k[i].fetch();
    q[i].fetch();
    if (!c.gates.per_channel && i > 0) return;
    decays[i].set_addresses(p.gates, p.gates.decay.at(0, token, row.head, n), row.head, n);
    decays[i].fetch();
  });
  if (live) beta.fetch();
  for (int i = row.lane; live && i < sequential_tile; i += Row::lanes) {
    const int channel = row.channel - t + i;
    memory.v[t][i] =
        channel < c.head_dim ? load_float<c.input>(p.x.at(token, row.head, channel)) : 0;
  }

  float key_squares = 0;
  float query_squares = 0;
  row.for_columns([&](int i, int /*n*/) {
    key_squares = fmaf(k[i].value(), k[i].value(), key_squares);
    query_squares = fmaf(q[i].value(), q[i].value(), query_squares);
  });
  const float key_scale = delta::unit_scale(c.gates, team_sum<Row::lanes>(key_squares));
  const float query_scale =
      p.gates.scale * delta::unit_scale(c.gates, team_sum<Row::lanes>(query_squares));
  row.for_columns([&](int i, int n) {
    memory.k[t].value[n] = k[i].value() * key_scale;
    memory.q[t].value[n] = q[i].value() * query_scale;
    if (c.gates.per_channel || i == 0)
      memory.alpha_minus_1[t].value[n] = decays[i].alpha_minus_1(p.gates);
  });
  if (row.lane == 0) memory.beta[t] = p.gates.beta_of(c.gates, beta.value());
}

template <Config c>
PLAIT_INLINE void sequential(const Params& p) {
  using Row = prefill::SequentialRow<c>;
  static_assert(sizeof(SequentialMemory<c>) <= c.shared_bytes());
  auto& memory = shared<SequentialMemory<c>>();
  Row row;
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  row.run(p, [&](int first, int length) {
    stage_token<c>(p, row, first + row.in_block, row.in_block < length, memory);
    __syncthreads();
#pragma unroll 2
    for (int t = 0; t < length; ++t) {
      const auto alpha_minus_1 = [&](int n) {
        return memory.alpha_minus_1[t].value[c.gates.per_channel ? n : 0];
      };
      float Sk[4] = {};
      row.for_columns([&](int i, int n) {
        const float decayed = fmaf(row.state[i], alpha_minus_1(n), row.state[i]);
        Sk[i % 4] = fmaf(decayed, memory.k[t].value[n], Sk[i % 4]);
      });
      const float total = team_sum<Row::lanes>((Sk[0] + Sk[1]) + (Sk[2] + Sk[3]));
      const float u = memory.beta[t] * (memory.v[t][row.in_block] - total);
      float sum = 0;
      row.for_columns([&](int i, int n) {
        // The decay and the write go in together, so that a token rounds the state once.
        row.state[i] += fmaf(u, memory.k[t].value[n], row.state[i] * alpha_minus_1(n));
        sum = fmaf(row.state[i], memory.q[t].value[n], sum);
      });
      row.write(p, first + t, team_sum<Row::lanes>(sum));
    }
    __syncthreads();
  });
}

}  // namespace plait::delta_prefill
