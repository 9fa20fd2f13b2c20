// The scanners: a warpgroup that carries one unit's state through the chunks, and makes its output.
#pragma once

#include "device/parts.cuh"
#include "ops/common/prefill/carry.cuh"
#include "ops/delta/gated_delta_rule_prefill/twin.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Scanner {
 public:
  PLAIT_INLINE Scanner(const Params& p, RingMemory<c>& memory, const Solved<c>& solved,
                       Twin<c>& twin, int unit)
      : p_(p), cursor_(memory), solved_(solved), twin_(twin), in_block_(unit), unit_(unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
    start(segment);
    if (rounds_ahead) state_.template pin<Mma>();  // Or a 16-bit initial state is spilled.
    round_ahead();
    prefill::for_chunks<c>(
        p_, segment,
        [&](int /*token*/, int length) {
          (c.twinned ? cursor_->filled : cursor_->mixed).wait(cursor_.lap());
          if (!c.bulk || length < tile) Mma::share_writes();
          scan_chunk();
          cursor_->done.arrive();
          cursor_.next();
          ++chunk_;
        },
        [&](char* slot, const prefill::Pool& pool) {
          if constexpr (c.kept != DType::none) state_.store(slot, pool, unit_);
        });
    if (!c.summary && !p_.leading) return;
    const int station = segment.first_station + segment.ordinal;
    if (c.summary && unit_.channel >= c.head_units() * tile) return store_transition(station);
    for_summary(station,
                [](float(&pair)[2], char* to) { store_pair<DType::float32, true>(to, pair); });
  }

 private:
  // A large state leaves registers for only two of its panels in 16 bits at a time.
  static constexpr bool rounds_ahead = Mma::asynchronous && c.panels() <= 2;
  // With two units there are no registers to start S * Q^T beside S * K^T, and no need: each unit's
  // products run during the other's arithmetic.
  static constexpr bool reads_out_late = rounds_ahead && c.units > 1 && !c.summary;
  static constexpr bool spare_registers = rounds_ahead && !reads_out_late;
  static constexpr bool reads_out_early = !reads_out_late && !c.summary;

  // A segment's summary, and in the end the state after it, are at its station.
  PLAIT_INLINE char* summary(int station) const {
    const int unit = unit_.head * (c.head_units() + c.panels()) + unit_.channel / tile;
    return p_.summaries.at(station, unit);
  }

  // As the chain's right operand: blocks of 16 x 16, each in two parts, as its lanes hold them.
  PLAIT_INLINE void store_transition(int station) const {
    Chunk* blocks = reinterpret_cast<Chunk*>(summary(station) +
                                             i64{Fragment::first_row()} * c.summary_row_bytes()) +
                    lane_id();
#pragma unroll
    for (int block = 0; block < 4 * c.panels(); ++block) {
      Chunk parts[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = state_.panels[block / 4].value[block % 4 * 4 + i];
        const auto split = Parts<DType::bfloat16, 2>::of(pair[0], pair[1]);
        parts[0].word[i] = transposed_block(split.part[0]);
        parts[1].word[i] = transposed_block(split.part[1]);
      }
      blocks[2L * block * warp_size] = parts[0];
      blocks[(2L * block + 1) * warp_size] = parts[1];
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_summary(int station, Visit visit) {
    char* first =
        summary(station) + i64{Fragment::row(0)} * c.summary_row_bytes() + 4L * Fragment::column(0);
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
        if (segment.ordinal <= 0 && segment.sequence.initial != nullptr)
          state_.load(segment.sequence.initial, p_.initial, unit_);
      }
      if (p_.leading) return;
      wait_for_previous_kernel();  // Every write of this launch comes after a scanner's.
      if (segment.ordinal > 0)
        for_summary(segment.first_station + segment.ordinal - 1, [](float(&pair)[2], char* from) {
          load_pair<DType::float32, true>(from, pair);
        });
    }
  }

  PLAIT_INLINE const Gates& gates() const { return cursor_->gates[0]; }

  // The assembler cannot know that, and moves no product across a branch on it.
  PLAIT_INLINE bool never() const { return p_.stations < 0; }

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

  // Starts S * K^T in `recalled`, and S * Q^T in `y` if that comes early.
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

  PLAIT_INLINE Packed residuals(Accumulator& recalled) const {
    const Factors factors(gates().recall);
    Packed left = load_packed<Lie::transposed>(cursor_.x(in_block_));
    Mma::template wait<(rounds_ahead && reads_out_early ? 1 : 0)>();
    Mma::pin(recalled);
    // Or S * Q^T would start early after all, and for lack of registers no product would overlap.
    if (reads_out_late && never()) return left;
    Fragment::for_pairs([&](int i) {
      const auto residual = [&](int j) {
        return fmaf(-factors[i].value[j], recalled.value[i][j], widen<c.input>(left.word[i], j));
      };
      left.word[i] = narrow<c.input>(residual(0), residual(1));
    });
    Mma::pin(left);
    return left;
  }

  // Any sooner, and the assembler would first wait for every product. Without the branch, it would
  // put the arithmetic after the next wait.
  PLAIT_INLINE void decay_beside_product(Accumulator& y) {
    if (spare_registers && never()) return;
    state_.scale(gates().decay);
    state_.template pin<Mma>();
    if constexpr (!c.summary) {
      Mma::pin(y);
      Fragment::for_pairs([&](int i) {
        const Pair factor = Pair::at(gates().readout, i);
        y.value[i][0] *= factor.value[0];
        y.value[i][1] *= factor.value[1];
      });
      Mma::pin(y);
    }
  }

  // Each product has the arithmetic for another to run beside it.
  PLAIT_INLINE void scan_chunk() {
    Accumulator recalled;
    Accumulator y;
    recall(recalled, y);
    cursor_->stocked.wait(cursor_.lap());
    if constexpr (c.twinned) twin_.wait_for_solution(cursor_, chunk_);
    const Packed residual = residuals(recalled);
    if constexpr (reads_out_late) {
      start_projection<true>(y);
      Mma::template wait<0>();
    }

    Accumulator written;
    Mma::begin();
    Mma::template multiply<Lie::transposed, false>(written, residual, solved_.matrix(chunk_, 1));
    Mma::template multiply<Lie::transposed>(written, residual, solved_.matrix(chunk_, 0));
    Mma::commit();
    const Factors exits(gates().exit);
    if constexpr (!c.summary) Mma::template wait<1>();
    decay_beside_product(y);
    Mma::template wait<0>();
    Mma::pin(written);

    if constexpr (!c.summary) {
      Packed within = pack<c.input>(written);
      Mma::pin(within);
      Mma::begin();
      Mma::template multiply<Lie::transposed>(y, within, solved_.matrix(chunk_, M_panel));
      Mma::commit();
    }
    Packed surviving;
    Fragment::for_pairs([&](int i) {
      surviving.word[i] = narrow<c.input>(written.value[i][0] * exits[i].value[0],
                                          written.value[i][1] * exits[i].value[1]);
    });
    Mma::pin(surviving);
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i)
      Mma::template multiply<Lie::upright>(state_.panels[i], surviving, cursor_.B(i));
    Mma::commit();

    if constexpr (!c.summary) {
      Mma::template wait<1>();
      Mma::pin(y);
      // A warp overwrites only the channels of v that it alone has read.
      __syncwarp();
      store_packed<Lie::transposed, Mma>(cursor_.x(in_block_), pack<c.input>(y));
    }
    Mma::template wait<0>();
    state_.template pin<Mma>();
    round_ahead();
  }

  const Params& p_;
  Cursor<c> cursor_;
  const Solved<c>& solved_;
  Twin<c>& twin_;
  u32 chunk_ = 0;
  int in_block_;
  prefill::Unit<c> unit_;
  prefill::Carry<c> state_;
  Packed rounded_[c.panels()];
};

}  // namespace plait::delta_prefill
