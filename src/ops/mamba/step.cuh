// Mamba's part of a decode step (ops/common/step/walk.cuh): its gates, and its update of a tile.
#pragma once

#include "ops/common/step/walk.cuh"
#include "ops/mamba/step_params.h"

namespace plait::ssu {

/// Of a row's operands, `decay` is exp(A * dt) if A is tied, `rate` is dt and `skip` is D.
template <auto c>
class Gates {
  using StagingPass = step::StagingPass<c>;

 public:
  PLAIT_INLINE void set_addresses(const Params& p, const step::Block<c>& block,
                                  const StagingPass& pass) {
    pass.for_gates([&](int i, int token, int row) {
      const auto [head, channel, rows] = block.place(row);
      steps_[i] = {.dt = {pass.at(p.dt, block.sequence, token, head, channel)},
                   .dt_bias = {p.dt_bias.at(head, channel)},
                   .A = {p.A.at(head, channel)},
                   .live = rows > 0};
    });
    for_rows(pass, [&](int i, int token, int row) {
      const auto [head, channel, rows] = block.place(row);
      rows_[i] = {.D = {p.D.at(head, channel)},
                  .z = {pass.at(p.z, block.sequence, token, head, channel)},
                  .live = rows > 0};
    });
  }

  template <class Each>
  PLAIT_INLINE void for_operands(const StagingPass& pass, Each each) {
    pass.for_gates([&](int i, int /*token*/, int /*row*/) {
      if (steps_[i].live) each(steps_[i].dt, steps_[i].dt_bias, steps_[i].A);
    });
    for_rows(pass, [&](int i, int /*token*/, int /*row*/) {
      if (rows_[i].live) each(rows_[i].D, rows_[i].z);
    });
  }

  template <class Staged>
  PLAIT_INLINE void store_staged(const Params& p, const StagingPass& pass, Staged& staged) const {
    pass.for_gates([&](int i, int token, int row) {
      const Step& loaded = steps_[i];
      auto& to = staged.rows[token][row];
      const float dt = p.step_size(loaded.dt.value(), loaded.dt_bias.value());
      to.rate = dt;
      if (c.tied) to.decay = mamba::decay_of(loaded.A.value(), dt);
    });
    for_rows(pass, [&](int i, int token, int row) {
      if (c.D != DType::none) staged.rows[token][row].skip = rows_[i].D.value();
      if (c.z != DType::none) staged.gates.output[token][row] = silu(rows_[i].z.value());
    });
  }

 private:
  struct Step {
    Pending<c.dt> dt;
    Pending<c.dt_bias> dt_bias;
    Pending<only_if(c.tied, c.A)> A;
    bool live;
  };
  struct Row {
    Pending<c.D> D;
    Pending<c.z> z;
    bool live;
  };

  template <class Visit>
  static PLAIT_INLINE void for_rows(const StagingPass& pass, Visit visit) {
    pass.template for_share<c.block_rows(), c.warps / 2>(visit);
  }

  Step steps_[StagingPass::share_of(StagingPass::gates)];
  Row rows_[StagingPass::share_of(c.block_rows())];
};

template <auto c>
class State {
  using StateTile = step::StateTile<c>;

 public:
  PLAIT_INLINE State(const Params& p, const step::Block<c>& block, int first_row)
      : first_row_(first_row) {
    if constexpr (!c.tied) {
      const step::Place place = block.place(first_row);
      StateTile::for_chunks(place, 0, [&](int r, int k, i64 /*offset*/, int bytes) {
        const int channel = place.channel + StateTile::row(r);
#pragma unroll
        for (int i = 0; i < c.chunk(); ++i) {
          const char* address = p.A.at(place.head, channel, StateTile::chunk(k) * c.chunk() + i);
          A_[r][k][i] = i * size_of(c.state) < bytes ? load_float<c.A>(address) : 0;
        }
      });
    }
  }

  PLAIT_INLINE void restart(const StateTile& tile) {
    StateTile::for_each([&](int r, int k) { tile.widen(r, k, state_[r][k]); });
  }

  /// Takes one token, and adds this lane's part of s . C to `sums`. Returns the rounded result, if
  /// that is plain.
  template <class Staged>
  PLAIT_INLINE StateTile advance(const StateTile& source, const Staged& staged, int token,
                                 float (&sums)[c.rows]) {
    StateTile rounded;
    StateTile::for_each([&](int r, int k) {
      // A lone token goes chunk by chunk, so that the tile is never in fp32 all at once.
      if (c.tokens == 1) source.widen(r, k, state_[r][k]);
      const auto& row = staged.rows[token][first_row_ + StateTile::row(r)];
      const float input = row.rate * row.x;
#pragma unroll
      for (int i = 0; i < c.chunk(); ++i) {
        const float B = staged.vectors[token][0].at(StateTile::chunk(k), i);
        const float C = staged.vectors[token][1].at(StateTile::chunk(k), i);
        float decay = row.decay;
        if constexpr (!c.tied) decay = mamba::decay_of(A_[r][k][i], row.rate);
        state_[r][k][i] = mamba::advance(state_[r][k][i], decay, input, B);
        sums[r] = fmaf(state_[r][k][i], C, sums[r]);
      }
      if (c.rounds_plainly()) rounded.bits[r][k] = narrow<c.state>(state_[r][k]);
      if (c.tokens == 1 && c.rounds_plainly()) pin_results(rounded.bits[r][k], sums[r]);
    });
    return rounded;
  }

  PLAIT_INLINE const auto& row(int r) const { return state_[r]; }

  template <class Staged>
  static PLAIT_INLINE float readout(const Staged& staged, int token, int row, float sum) {
    const auto& operands = staged.rows[token][row];
    return mamba::Readout{c.D == DType::none ? 0 : __fmul_rn(operands.skip, operands.x),
                          c.z == DType::none ? 1 : staged.gates.output[token][row]}(sum);
  }

 private:
  // Keeps the compiler from putting this chunk's work off until its results are used.
  static PLAIT_INLINE void pin_results(Chunk& chunk, float& sum) {
    u32* word = chunk.word;
    asm volatile("" : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3]), "+f"(sum));
  }

  int first_row_;
  float state_[c.rows][c.chunks_per_lane()][c.chunk()];
  float A_[c.tied ? 1 : c.rows][c.chunks_per_lane()][c.chunk()];
};

template <auto c>
struct Rule {
  struct Shared {
    float output[c.tokens][c.gated_rows()];  ///< silu(z)
  };
  using Gates = ssu::Gates<c>;
  using State = ssu::State<c>;

  static constexpr int rhs_count = 1;

  static PLAIT_INLINE float value_of(const typename step::Operands<c>::Row& row, float /*Sk*/,
                                     float /*squares*/) {
    return __fmul_rn(row.rate, row.x);
  }

  template <class Staged>
  static PLAIT_INLINE float output(const Params& /*p*/, const Staged& staged, int token, int row,
                                   float sum, float /*squares*/) {
    return State::readout(staged, token, row, sum);
  }
};

}  // namespace plait::ssu
