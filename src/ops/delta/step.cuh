// The delta rule's part of a decode step (ops/common/step/walk.cuh): its gates, and its update of a
// tile.
//
// The rows of S are independent, so a team needs only its own: S . k is one sum across its lanes.
// The norms of q and k are summed in the same shuffles, and scale sums, never vectors.
#pragma once

#include "ops/common/step/walk.cuh"
#include "ops/delta/gates.cuh"
#include "ops/delta/step_params.h"

namespace plait::delta_step {

/// Of a row's operands, `rate` is beta, and `decay` is alpha unless that is per channel.
template <auto c>
class Gates {
  using StagingPass = step::StagingPass<c>;

 public:
  PLAIT_INLINE void set_addresses(const Params& p, const step::Block<c>& block,
                                  const StagingPass& pass) {
    pass.for_gates([&](int i, int token, int row) {
      const step::Place place = block.place(row);
      const char* beta = pass.at(p.gates.beta, block.sequence, token, place.head);
      rows_[i] = {{beta + block.group * p.gates.group_gap}, place.head, place.rows > 0};
    });
    for_decays(pass, [&](int i, int token, int item) {
      const int n = c.gates.per_channel ? item % c.padded_dstate() : 0;
      const int head =
          c.gates.per_channel ? block.place(0).head + item / c.padded_dstate() : rows_[i].head;
      const char* decay = pass.at(p.gates.decay, block.sequence, token, head, n);
      decays_[i].pending.set_addresses(p.gates, decay + block.group * p.gates.group_gap, head, n);
      decays_[i].live = c.gates.per_channel
                            ? n < c.dstate && head < (block.group + 1) * c.heads_per_group
                            : rows_[i].live;
    });
  }

  template <class Each>
  PLAIT_INLINE void for_operands(const StagingPass& pass, Each each) {
    for_decays(pass, [&](int i, int /*token*/, int /*item*/) {
      if (decays_[i].live) each(decays_[i].pending);
    });
    pass.for_gates([&](int i, int /*token*/, int /*row*/) {
      if (rows_[i].live) each(rows_[i].beta);
    });
  }

  template <class Staged>
  PLAIT_INLINE void store_staged(const Params& p, const StagingPass& pass, Staged& staged) const {
    for_decays(pass, [&](int i, int token, int item) {
      const float alpha = decays_[i].pending.alpha(p.gates);
      if constexpr (c.gates.per_channel) {
        staged.gates.decays[token][item / c.padded_dstate()][item % c.padded_dstate()] = alpha;
      } else {
        staged.rows[token][item * c.gate_rows()].decay = alpha;
      }
    });
    pass.for_gates([&](int i, int token, int row) {
      staged.rows[token][row].rate = p.gates.beta_of(c.gates, rows_[i].beta.value());
    });
  }

 private:
  static constexpr int decays =
      c.gates.per_channel ? c.block_heads() * c.padded_dstate() : StagingPass::gates;

  template <class Visit>
  static PLAIT_INLINE void for_decays(const StagingPass& pass, Visit visit) {
    pass.template for_share<decays, c.warps / 2>(visit);
  }

  struct Row {
    Pending<c.gates.beta> beta;
    int head;
    bool live;
  };
  struct Decay {
    delta::PendingDecay<c.gates> pending;
    bool live;
  };

  Row rows_[StagingPass::share_of(StagingPass::gates)];
  Decay decays_[StagingPass::share_of(decays)];
};

/// u in S += u * k^T, for k as it came: beta * (v - S . k) with the norm's scale, given S . k and
/// its sum of `squares`.
template <auto c>
PLAIT_INLINE float u_of(const typename step::Operands<c>::Row& row, float Sk, float squares) {
  const float scale = delta::unit_scale(c.gates, squares);
  return __fmul_rn(row.rate * scale, fmaf(Sk, -scale, row.x));
}

template <auto c>
class State {
  using StateTile = step::StateTile<c>;

 public:
  PLAIT_INLINE State(const Params& p, const step::Block<c>& block, int first_row)
      : first_row_(first_row),
        head_(lesser(block.place(first_row).head - block.place(0).head, c.block_heads() - 1)),
        scale_(p.gates.scale) {}

  PLAIT_INLINE void restart(const StateTile& tile) {
    StateTile::for_each([&](int r, int k) { tile.widen(r, k, state_[r][k]); });
  }

  /// Takes one token, and adds this lane's part of S . q to `sums`. Returns the rounded result, if
  /// that is plain.
  template <class Staged>
  PLAIT_INLINE StateTile advance(const StateTile& source, const Staged& staged, int token,
                                 float (&sums)[c.rows]) {
    if (c.tokens == 1) restart(source);
    const auto& keys = staged.vectors[token][0];
    const auto& queries = staged.vectors[token][1];
    const auto row = [&](int r) -> const auto& {
      return staged.rows[token][first_row_ + StateTile::row(r)];
    };

    float Sk[c.rows] = {};
    float key_squares = 0;
    float query_squares = 0;
    StateTile::for_each([&](int r, int k) {
#pragma unroll
      for (int i = 0; i < c.chunk(); ++i) {
        const float key = keys.at(StateTile::chunk(k), i);
        if constexpr (c.gates.per_channel) {
          state_[r][k][i] = __fmul_rn(state_[r][k][i],
                                      staged.gates.decays[token][head_].at(StateTile::chunk(k), i));
        } else {
          state_[r][k][i] = __fmul_rn(state_[r][k][i], row(r).decay);
        }
        Sk[r] = fmaf(state_[r][k][i], key, Sk[r]);
        if (r == 0) key_squares = fmaf(key, key, key_squares);
        if (r == 0)
          query_squares = fmaf(queries.at(StateTile::chunk(k), i),
                               queries.at(StateTile::chunk(k), i), query_squares);
      }
    });
    team_totals<c.lanes, StateTile::apart, c.gates.l2_norm>(Sk, key_squares, query_squares);

    float u[c.rows];
#pragma unroll
    for (int r = 0; r < c.rows; ++r) u[r] = u_of<c>(row(r), Sk[r], key_squares);
    StateTile rounded;
    StateTile::for_each([&](int r, int k) {
#pragma unroll
      for (int i = 0; i < c.chunk(); ++i) {
        state_[r][k][i] = fmaf(u[r], keys.at(StateTile::chunk(k), i), state_[r][k][i]);
        sums[r] = fmaf(state_[r][k][i], queries.at(StateTile::chunk(k), i), sums[r]);
      }
      if (c.rounds_plainly()) rounded.bits[r][k] = narrow<c.state>(state_[r][k]);
    });
    query_scale_ = scale_ * delta::unit_scale(c.gates, query_squares);
    return rounded;
  }

  PLAIT_INLINE const auto& row(int r) const { return state_[r]; }

  template <class Staged>
  PLAIT_INLINE float readout(const Staged& /*staged*/, int /*token*/, int /*row*/,
                             float sum) const {
    return sum * query_scale_;
  }

 private:
  // All the sums go through each exchange together, so that their latencies overlap.
  template <int lanes, int apart, bool normed>
  static PLAIT_INLINE void team_totals(float (&rows)[c.rows], float& first, float& second) {
#pragma unroll
    for (int distance = lanes / 2 * apart; distance >= apart; distance /= 2) {
#pragma unroll
      for (float& sum : rows) sum += __shfl_xor_sync(whole_warp, sum, distance);
      if (normed) first += __shfl_xor_sync(whole_warp, first, distance);
      if (normed) second += __shfl_xor_sync(whole_warp, second, distance);
    }
  }

  int first_row_, head_;
  float scale_, query_scale_ = 0;
  float state_[c.rows][c.chunks_per_lane()][c.chunk()];
};

template <auto c, bool per_channel = c.gates.per_channel>
struct Decays {};

template <auto c>
struct Decays<c, true> {
  step::Vector<c> decays[c.tokens][c.block_heads()];
};

template <auto c>
struct Rule {
  using Shared = Decays<c>;
  using Gates = delta_step::Gates<c>;
  using State = delta_step::State<c>;

  static constexpr int rhs_count = 2;

  static PLAIT_INLINE float value_of(const typename step::Operands<c>::Row& row, float Sk,
                                     float squares) {
    return u_of<c>(row, Sk, squares);
  }

  template <class Staged>
  static PLAIT_INLINE float output(const Params& p, const Staged& /*staged*/, int /*token*/,
                                   int /*row*/, float sum, float squares) {
    return sum * (p.gates.scale * delta::unit_scale(c.gates, squares));
  }
};

}  // namespace plait::delta_step
