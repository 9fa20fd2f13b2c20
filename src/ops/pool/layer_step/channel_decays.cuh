// KDA's decays differ along a key, so they go into the keys and the probes before those meet
// (logged.cuh).
#pragma once

#include "device/reduce.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

/// Takes each logged key, and the state's columns, to the log's end. A thread has two channels.
template <auto c>
PLAIT_INLINE void decay_keys(Shared<c>& s) {
  constexpr DType dtype = c.log_decay_dtype();
  for_turns<c.columns() / 2, c.threads()>(thread_id(), [&](int /*turn*/, int pair) {
    const int n = 2 * pair;
    float keys[most_entries][2];
    float exponents[2] = {};
#pragma unroll
    for (int e = most_entries - 1; e >= 0; --e) {
      read_parts<c.key_parts()>(keys[e], [&](int part) { return &s.keys[part][e][n]; });
      const auto logged = Elements<dtype, 2>::read(&s.log_decays[e][n * size_of(dtype)]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        keys[e][i] *= power_of_2(exponents[i]);
        exponents[i] += logged[i];
      }
      for_parts<bf16, c.staged_parts()>(
          keys[e], [&](int part, const auto& rounded) { rounded.write(&s.keys[part][e][n]); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) s.column_factors[0][n + i] *= power_of_2(exponents[i]);
  });
}

/// Takes each probe back along its token's path, where it meets this step's keys. A warp has a
/// probe.
template <auto c>
PLAIT_INLINE void decay_probes(const Block<c>& b) {
  constexpr int turns = ceil_div(c.columns() / 4, warp_size);
  auto& s = b.shared.probing;
  const auto for_channels = [&](auto visit) {
    for_turns<c.columns() / 4, warp_size>(lane_id(), [&](int turn, int i) { visit(turn, 4 * i); });
  };
  const auto read = [&](float(&to)[4], int vector, int n) {
    read_parts<c.key_parts()>(to, [&](int part) { return &s.vectors[part][vector][n]; });
  };
#pragma unroll 1
  for (int j = c.warps - 1 - uniform_warp_id(); j < c.probes(); j += c.warps) {
    if (!b.has_token(j % c.tokens)) continue;
    float probe[turns][4];
    for_channels([&](int turn, int n) { read(probe[turn], j, n); });
    for (int from = j % c.tokens; from >= 0; from = b.drafts.parent(c.tree, from)) {
      float sum = 0;
      for_channels([&](int turn, int n) {
        float key[4];
        read(key, c.tokens + from, n);
        const auto decays = Floats<4>::read(&b.shared.decays[from][n]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sum = fmaf(probe[turn][i], key[i], sum);
          probe[turn][i] *= decays[i];
        }
      });
      sum = team_sum<warp_size>(sum);
      if (lane_id() == 0) s.fresh_weights[0][j][from] = sum;
    }
    for_channels([&](int turn, int n) {
      for_parts<bf16, c.staged_parts()>(probe[turn], [&](int part, const auto& rounded) {
        rounded.write(&s.decayed[part][j][n]);
      });
    });
  }
}

}  // namespace plait::pool::step
