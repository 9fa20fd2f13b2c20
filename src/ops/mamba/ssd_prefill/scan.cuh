// A scanner is the warpgroup that carries one unit's state through the chunks, and makes its
// output.
#pragma once

#include "ops/mamba/ssd_prefill/gates.cuh"
#include "ops/mamba/ssd_prefill/summary.cuh"

namespace plait::ssd {

template <Config c, class Mma>
class Scanner {
 public:
  PLAIT_INLINE Scanner(const Params& p, RingMemory<c>& memory, int unit)
      : p_(p), stage_(memory), in_block_(unit), unit_(unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = !c.summary && Fragment::row(i) < unit_.channels;
      D_[i] = live ? load_float<c.D>(p_.D.at(unit_.head, unit_.channel + Fragment::row(i))) : 0;
    }
    start(segment);
    // Or a 16-bit initial state is spilled, and each product waits for the one before.
    state_.template pin<Mma>();
    round_ahead();
    for_chunks<c>(
        p_, segment,
        [&](int /*token*/, int length) {
          wait_for_BC<c, Mma>(stage_, length < tile_size);
          stage_->x_full.wait(stage_.phase());
          if constexpr (c.summary) {
            summarise_chunk();
          } else {
            scan_chunk();
          }
          stage_->empty.arrive();
          stage_.next();
        },
        [&](char* slot, const Pool& pool) {
          if constexpr (c.kept != DType::none) state_.store(slot, pool, unit_);
        });
    if (c.summary) summary(segment, segment.ordinal).store(state_, log_decay_);
  }

 private:
  // A large state leaves registers for only two of its panels in 16 bits at a time.
  static constexpr bool rounds_ahead = Mma::asynchronous && c.panels() <= 2 && !c.summary;

  PLAIT_INLINE Summary<c> summary(const Segment& segment, int ordinal) const {
    return Summary<c>(p_.summaries.at(segment.first_segment_slot + ordinal, unit_.index));
  }

  // A cut sequence's first summary is its initial state. Only that copy is safe to read in the
  // second launch, whose last segment may be writing the final state to the same slot.
  PLAIT_INLINE void start(const Segment& segment) {
    char* initial = segment.sequence.initial;
    if constexpr (c.initial != DType::none) {
      if (initial != nullptr && segment.ordinal == (c.summary ? 0 : -1))
        state_.load(initial, p_.initial, unit_);
    }
    if (c.summary) return;
    wait_for_previous_kernel();  // Every write of this launch comes after a scanner's.
#pragma unroll 1
    for (int i = initial != nullptr ? 0 : 1; i <= segment.ordinal; ++i)
      summary(segment, i).advance(state_);
  }

  PLAIT_INLINE const Gates& gates() const { return stage_->gates[in_block_]; }

  // Decays S, and returns the left factor of what the chunk adds to it.
  PLAIT_INLINE Packed prepare_update(const Packed& x) {
    Packed weighted;
    Fragment::for_pairs([&](int i) {
      const float* to_end = gates().scaling[Fragment::column(i) / 2].to_end;
      weighted.word[i] = narrow<c.input>(widen<c.input>(x.word[i], 0) * to_end[0],
                                         widen<c.input>(x.word[i], 1) * to_end[1]);
    });
    state_.scale(gates().decay);
    Mma::pin(weighted);
    state_.template pin<Mma>();
    return weighted;
  }

  PLAIT_INLINE void start_update(const Packed& weighted) {
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      Mma::template multiply<Major::row>(state_.panels[i], weighted, stage_.B(i));
    }
    Mma::commit();
  }

  PLAIT_INLINE void summarise_chunk() {
    log_decay_ += gates().log_decay;
    start_update(prepare_update(load_packed<Major::column>(stage_.x(in_block_))));
    Mma::template wait<0>();
    state_.template pin<Mma>();
  }

  PLAIT_INLINE void round_state(int panel) {
    rounded_[panel] = pack<c.input>(state_.panels[panel]);
    Mma::pin(rounded_[panel]);
  }

  PLAIT_INLINE void round_ahead() {
#pragma unroll
    for (int i = 0; rounds_ahead && i < c.panels(); ++i) round_state(i);
  }

  // Each product has the arithmetic for the next one to run beside it.
  PLAIT_INLINE void scan_chunk() {
    Accumulator y;
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      if (!rounds_ahead) round_state(i);
      if (!rounds_ahead || i == 0) Mma::begin();
      if (i == 0) Mma::template multiply<Major::column, false>(y, rounded_[i], stage_.C(i));
      if (i > 0) Mma::template multiply<Major::column>(y, rounded_[i], stage_.C(i));
      if (!rounds_ahead || i + 1 == c.panels()) Mma::commit();
      if (!rounds_ahead && i > 0) Mma::template wait<1>();
    }
    const Packed x = load_packed<Major::column>(stage_.x(in_block_));
    const Packed weighted = prepare_update(x);
    stage_->matrices_full.wait(stage_.phase());
    Mma::template wait<0>();
    Mma::pin(y);

    start_update(weighted);
    Fragment::for_pairs([&](int i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        y.value[i][j] *= gates().scaling[Fragment::column(i) / 2].from_start[j];
        if (c.D != DType::none) y.value[i][j] += D_[i % 2] * widen<c.input>(x.word[i], j);
      }
    });
    Mma::pin(y);

    Mma::begin();
    Mma::template multiply<Major::column>(y, x, stage_.matrix(in_block_));
    Mma::commit();
    Mma::template wait<1>();
    state_.template pin<Mma>();
    round_ahead();
    Mma::template wait<0>();
    Mma::pin(y);

    if constexpr (c.gated()) {
      const Packed z = load_packed<Major::column>(stage_.z(in_block_));
      Fragment::for_pairs([&](int i) {
        y.value[i][0] *= silu(widen<c.input>(z.word[i], 0));
        y.value[i][1] *= silu(widen<c.input>(z.word[i], 1));
      });
    }
    // A warp overwrites only the channels of x that it alone has read.
    __syncwarp();
    store_packed<Major::column, Mma>(stage_.x(in_block_), pack<c.input>(y));
  }

  const Params& p_;
  Stage<c> stage_;
  int in_block_;
  Unit<c> unit_;
  prefill::StateAccumulator<c> state_;
  Packed rounded_[c.panels()];
  float D_[2];
  float log_decay_ = 0;
};

}  // namespace plait::ssd
