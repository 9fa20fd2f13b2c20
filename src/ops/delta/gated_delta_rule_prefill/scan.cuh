// A scanner is the warpgroup that carries one unit's state through the chunks, and makes its
// output.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/exchange.cuh"
#include "ops/delta/gated_delta_rule_prefill/segment_state.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Scanner {
 public:
  PLAIT_INLINE Scanner(const Params& p, RingMemory<c>& memory, const Solved<c>& solved,
                       ClusterExchange<c>& exchange, int unit)
      : p_(p),
        stage_(memory),
        solved_(solved),
        exchange_(exchange),
        in_block_(unit),
        state_(p, unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
    state_.start(segment);
    if (rounds_ahead) state_.template pin<Mma>();  // Or a 16-bit initial state is spilled.
    round_ahead();
    prefill::for_chunks<c>(
        p_, segment,
        [&](int /*token*/, int length) {
          (c.clustered ? stage_->BC_full : stage_->matrices_full).wait(stage_.phase());
          if (!c.bulk || length < tile_size) Mma::fence_proxy_async();
          scan_chunk();
          stage_->empty.arrive();
          stage_.next();
          ++chunk_;
        },
        [&](char* slot, const prefill::Pool& pool) { state_.keep(slot, pool); });
    state_.finish(segment);
  }

 private:
  // A large state leaves registers for only two of its panels in 16 bits at a time.
  static constexpr bool rounds_ahead = Mma::asynchronous && c.panels() <= 2;
  // With two units there are no registers to start S * Q^T beside S * K^T, and no need: each unit's
  // products run during the other's arithmetic.
  static constexpr bool late_SQt = rounds_ahead && c.units > 1 && !c.summary;
  static constexpr bool spare_registers = rounds_ahead && !late_SQt;
  static constexpr bool early_SQt = !late_SQt && !c.summary;

  PLAIT_INLINE const Gates& gates() const { return stage_->gates[0]; }

  // Always false; stops ptxas moving wgmma across a branch on it.
  PLAIT_INLINE bool opaque_false() const { return p_.segment_slots < 0; }

  PLAIT_INLINE void round_state(int panel) {
    rounded_[panel] = pack<c.input>(state_.panels[panel]);
    Mma::pin(rounded_[panel]);
  }

  PLAIT_INLINE void round_ahead() {
#pragma unroll
    for (int i = 0; rounds_ahead && i < c.panels(); ++i) round_state(i);
  }

  PLAIT_INLINE void project(Accumulator& to, int panel, Panel right) const {
    if (panel == 0) Mma::template multiply<Major::column, false>(to, rounded_[panel], right);
    if (panel > 0) Mma::template multiply<Major::column>(to, rounded_[panel], right);
  }

  template <bool queries>
  PLAIT_INLINE void start_projection(Accumulator& to) const {
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) project(to, i, queries ? stage_.C(i) : stage_.B(i));
    Mma::commit();
  }

  // Starts S * K^T in `SKt`, and S * Q^T in `O` if that comes early.
  PLAIT_INLINE void start_state_products(Accumulator& SKt, Accumulator& O) {
    if constexpr (rounds_ahead) {
      start_projection<false>(SKt);
      if (early_SQt) start_projection<true>(O);
    } else {
#pragma unroll
      for (int i = 0; i < c.panels(); ++i) {
        round_state(i);
        Mma::begin();
        project(SKt, i, stage_.B(i));
        if (early_SQt) project(O, i, stage_.C(i));
        Mma::commit();
        Mma::template wait<0>();
      }
    }
  }

  // One number for each token. With registers to spare, they are read before a wait, not after it.
  class Factors {
   public:
    explicit PLAIT_INLINE Factors(const float* by_token) : by_token_(by_token) {
#pragma unroll
      for (int i = 0; spare_registers && i < Fragment::pairs / 2; ++i)
        pairs_[i] = Pair::at(by_token, 2 * i);
    }
    PLAIT_INLINE Pair operator[](int i) const {
      return spare_registers ? pairs_[i / 2] : Pair::at(by_token_, i);
    }

   private:
    const float* by_token_;
    Pair pairs_[Fragment::pairs / 2];
  };

  PLAIT_INLINE Packed residuals(Accumulator& SKt) const {
    const Factors factors(gates().k_factor);
    Packed left = load_packed<Major::column>(stage_.x(in_block_));
    Mma::template wait<(rounds_ahead && early_SQt ? 1 : 0)>();
    Mma::pin(SKt);
    // Without this branch, S * Q^T would start early after all, and for lack of registers no
    // product would overlap.
    if (late_SQt && opaque_false()) return left;
    Fragment::for_pairs([&](int i) {
      const auto residual = [&](int j) {
        return fmaf(-factors[i].value[j], SKt.value[i][j], widen<c.input>(left.word[i], j));
      };
      left.word[i] = narrow<c.input>(residual(0), residual(1));
    });
    Mma::pin(left);
    return left;
  }

  // Any sooner, and ptxas would first wait for every product. Without the branch, it would
  // put the arithmetic after the next wait.
  PLAIT_INLINE void decay_beside_product(Accumulator& O) {
    if (spare_registers && opaque_false()) return;
    state_.scale(gates().decay);
    state_.template pin<Mma>();
    if constexpr (!c.summary) {
      Mma::pin(O);
      Fragment::for_pairs([&](int i) {
        const Pair factor = Pair::at(gates().q_factor, i);
        O.value[i][0] *= factor.value[0];
        O.value[i][1] *= factor.value[1];
      });
      Mma::pin(O);
    }
  }

  // Each product has the arithmetic for another to run beside it.
  PLAIT_INLINE void scan_chunk() {
    Accumulator SKt;
    Accumulator O;
    start_state_products(SKt, O);
    stage_->x_full.wait(stage_.phase());
    if constexpr (c.clustered) exchange_.wait_for_solution(stage_, chunk_);
    const Packed residual = residuals(SKt);
    if constexpr (late_SQt) {
      start_projection<true>(O);
      Mma::template wait<0>();
    }

    Accumulator U;
    Mma::begin();
    Mma::template multiply<Major::column, false>(U, residual, solved_.matrix(chunk_, 1));
    Mma::template multiply<Major::column>(U, residual, solved_.matrix(chunk_, 0));
    Mma::commit();
    const Factors decays_to_end(gates().to_end);
    if constexpr (!c.summary) Mma::template wait<1>();
    decay_beside_product(O);
    Mma::template wait<0>();
    Mma::pin(U);

    if constexpr (!c.summary) {
      Packed U_packed = pack<c.input>(U);
      Mma::pin(U_packed);
      Mma::begin();
      Mma::template multiply<Major::column>(O, U_packed, solved_.matrix(chunk_, M_panel));
      Mma::commit();
    }
    Packed U_decayed;
    Fragment::for_pairs([&](int i) {
      U_decayed.word[i] = narrow<c.input>(U.value[i][0] * decays_to_end[i].value[0],
                                          U.value[i][1] * decays_to_end[i].value[1]);
    });
    Mma::pin(U_decayed);
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i)
      Mma::template multiply<Major::row>(state_.panels[i], U_decayed, stage_.B(i));
    Mma::commit();

    if constexpr (!c.summary) {
      Mma::template wait<1>();
      Mma::pin(O);
      // A warp overwrites only the channels of v that it alone has read.
      __syncwarp();
      store_packed<Major::column, Mma>(stage_.x(in_block_), pack<c.input>(O));
    }
    Mma::template wait<0>();
    state_.template pin<Mma>();
    round_ahead();
  }

  const Params& p_;
  Stage<c> stage_;
  const Solved<c>& solved_;
  ClusterExchange<c>& exchange_;
  u32 chunk_ = 0;
  int in_block_;
  SegmentState<c> state_;
  Packed rounded_[c.panels()];
};

}  // namespace plait::delta_prefill
