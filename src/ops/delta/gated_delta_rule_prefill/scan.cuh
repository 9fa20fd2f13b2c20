// The scanners: a warpgroup that carries one unit's state through the chunks, and makes its output.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/gates.cuh"
#include "ops/prefill/carry.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Scanner {
 public:
  PLAIT_INLINE Scanner(const Params& p, RingMemory<c>& memory, int unit)
      : p_(p), cursor_(memory), in_block_(unit), unit_(unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
    start(segment);
    round_ahead();
    prefill::for_chunks<c>(
        p_, segment,
        [&](int /*token*/, int length) {
          prefill::receive<c, Mma>(cursor_, length);
          scan_chunk();
          cursor_->done.arrive();
          cursor_.next();
        },
        [&](char* slot, const prefill::Pool& pool) {
          if constexpr (c.kept != DType::none) state_.store(slot, pool, unit_);
        });
    if (c.summary)
      for_summary(segment,
                  [](float(&pair)[2], char* to) { store_pair<DType::float32, true>(to, pair); });
  }

 private:
  // A large state leaves registers for only two of its panels in 16 bits at a time.
  static constexpr bool rounds_ahead = Mma::asynchronous && c.panels() <= 2;
  // With two units there are no registers to start S * Q^T beside S * K^T, and no need: each unit's
  // products run during the other's arithmetic.
  static constexpr bool reads_out_late = rounds_ahead && c.units > 1 && !c.summary;
  static constexpr bool reads_out_early = !reads_out_late && !c.summary;

  template <class Visit>
  PLAIT_INLINE void for_summary(const Segment& segment, Visit visit) {
    const int unit = unit_.head * (c.head_units() + c.panels()) + unit_.channel / tile;
    char* first = p_.summaries.at(segment.first_station + segment.ordinal, unit) +
                  i64{Fragment::row(0)} * c.summary_row_bytes() + 4L * Fragment::column(0);
    state_.for_pairs([&](float(&pair)[2], int panel, int i) {
      visit(pair, first + i % 2 * 8L * c.summary_row_bytes() + 4L * (panel * tile + i / 2 * 8));
    });
  }

  PLAIT_INLINE void start(const Segment& segment) {
    if constexpr (c.summary) {
      const int first =
          unit_.channel - c.head_units() * tile + Fragment::row(0) - Fragment::column(0);
      state_.for_pairs([&](float(&pair)[2], int panel, int i) {
        const int ahead = first + i % 2 * 8 - (panel * tile + i / 2 * 8);
        pair[0] = ahead == 0 ? 1 : 0;
        pair[1] = ahead == 1 ? 1 : 0;
      });
    } else {
      if constexpr (c.initial != DType::none) {
        if (segment.ordinal < 0 && segment.sequence.initial != nullptr)
          state_.load(segment.sequence.initial, p_.initial, unit_);
      }
      wait_for_previous_kernel();  // Every write of this launch comes after a scanner's.
      if (segment.ordinal >= 0)
        for_summary(segment, [](float(&pair)[2], char* from) {
          load_pair<DType::float32, true>(from, pair);
        });
    }
  }

  PLAIT_INLINE const Gates& gates() const { return cursor_->gates[0]; }

  PLAIT_INLINE void round_state(int panel) {
    rounded_[panel] = pack<c.input>(state_.panels[panel]);
    Mma::pin(rounded_[panel]);
  }

  PLAIT_INLINE void round_ahead() {
#pragma unroll
    for (int i = 0; rounds_ahead && i < c.panels(); ++i) round_state(i);
  }

  PLAIT_INLINE void project(Accumulator& to, int panel, Panel right) const {
    if (panel == 0) Mma::template multiply<Lie::transposed, false>(to, rounded_[panel], right);
    if (panel > 0) Mma::template multiply<Lie::transposed>(to, rounded_[panel], right);
  }

  template <bool queries>
  PLAIT_INLINE void start_projection(Accumulator& to) const {
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) project(to, i, queries ? cursor_.C(i) : cursor_.B(i));
    Mma::commit();
  }

  // Sets `recalled` to S * K^T, starts S * Q^T in `y` if that comes early, and decays S.
  PLAIT_INLINE void recall(Accumulator& recalled, Accumulator& y) {
    if constexpr (rounds_ahead) {
      start_projection<false>(recalled);
      if (reads_out_early) start_projection<true>(y);
    } else {
#pragma unroll
      for (int i = 0; i < c.panels(); ++i) {
        round_state(i);
        Mma::begin();
        project(recalled, i, cursor_.B(i));
        if (reads_out_early) project(y, i, cursor_.C(i));
        Mma::commit();
        Mma::template wait<0>();
      }
    }
    state_.scale(gates().decay);
    state_.template pin<Mma>();
    cursor_->mixed.wait(cursor_.lap());
    Mma::template wait<(rounds_ahead && reads_out_early ? 1 : 0)>();
    Mma::pin(recalled);
  }

  PLAIT_INLINE Packed residuals(const Accumulator& recalled) const {
    Packed left;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u32 v[4];
      load_block<true>(v, detail::own_block<Lie::transposed>(cursor_.x(in_block_), step));
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int i = 4 * step + part;
        const Pair factor = Pair::at(gates().recall, i);
        left.word[i] = narrow<c.input>(
            fmaf(-factor.value[0], recalled.value[i][0], widen<c.input>(v[part], 0)),
            fmaf(-factor.value[1], recalled.value[i][1], widen<c.input>(v[part], 1)));
      }
    }
    Mma::pin(left);
    return left;
  }

  static PLAIT_INLINE void scale_columns(Accumulator& matrix, const float* by_token) {
    Fragment::for_pairs([&](int i) {
      const Pair factor = Pair::at(by_token, i);
      matrix.value[i][0] *= factor.value[0];
      matrix.value[i][1] *= factor.value[1];
    });
  }

  // Each product has the arithmetic for another to run beside it.
  PLAIT_INLINE void scan_chunk() {
    Accumulator recalled;
    Accumulator y;
    recall(recalled, y);
    const Packed residual = residuals(recalled);
    if constexpr (reads_out_late) {
      start_projection<true>(y);
      Mma::template wait<0>();
    }

    Accumulator written;
    Mma::begin();
    Mma::template multiply<Lie::transposed, false>(written, residual, cursor_.matrix(0));
    Mma::commit();
    if constexpr (!c.summary) {
      Mma::template wait<1>();
      Mma::pin(y);
      scale_columns(y, gates().readout);
      Mma::pin(y);
    }
    Mma::template wait<0>();
    Mma::pin(written);

    Packed surviving;
    Fragment::for_pairs([&](int i) {
      const Pair exit = Pair::at(gates().exit, i);
      surviving.word[i] =
          narrow<c.input>(written.value[i][0] * exit.value[0], written.value[i][1] * exit.value[1]);
    });
    Mma::pin(surviving);
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i)
      Mma::template multiply<Lie::upright>(state_.panels[i], surviving, cursor_.B(i));
    Mma::commit();

    if constexpr (!c.summary) {
      Packed within = pack<c.input>(written);
      Mma::pin(within);
      Mma::begin();
      Mma::template multiply<Lie::transposed>(y, within, cursor_.matrix(1));
      Mma::commit();
    }
    Mma::template wait<(c.summary ? 0 : 1)>();
    state_.template pin<Mma>();
    round_ahead();
    if constexpr (!c.summary) {
      Mma::template wait<0>();
      Mma::pin(y);
      // A warp overwrites only the channels of v that it alone has read.
      __syncwarp();
      store_packed<Lie::transposed, Mma>(cursor_.x(in_block_), pack<c.input>(y));
    }
  }

  const Params& p_;
  Cursor<c> cursor_;
  int in_block_;
  prefill::Unit<c> unit_;
  prefill::Carry<c> state_;
  Packed rounded_[c.panels()];
};

}  // namespace plait::delta_prefill
