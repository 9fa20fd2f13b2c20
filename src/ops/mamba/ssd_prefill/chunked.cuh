// The recurrence over a chunk of 64 tokens is four matrix products. With a(q) the sum of A * dt up
// to token q, and the state S as [channel, dstate]:
//
//   M[q, k] = (C[q] . B[k]) * exp(a(q) - a(k)) * dt[k]   for k <= q
//   Y^T     = (S * C^T) * exp(a) + X^T * M^T + D * X^T
//   S       = S * exp(a(last)) + (X^T * dt * exp(a(last) - a)) * B
//
// Bound by memory: the state never leaves the chip, so each input is read once. A block owns one or
// two units of one group, for a sequence or a segment of it, and has specialised warps:
//
//   warpgroup 0   copiers and gaters (feed.cuh)
//   warpgroup 1   mixers: C * B^T once for the block, and from it each unit's M
//   the others    scanners, a warpgroup for each unit, with S in its accumulators
//
// Y is transposed so that S is a left operand, which tensor cores take from registers.
//
// A long sequence is cut exactly. A first launch summarises each segment: its state from zero, and
// its total decay. In the second, each segment folds the summaries before it into its start.
#pragma once

#include "ops/mamba/ssd_prefill/carry.cuh"
#include "ops/mamba/ssd_prefill/feed.cuh"

namespace plait::ssd {

/// Waits for a chunk. Unless the copy engine brought it, it came by ordinary writes.
template <Config c, class Mma>
PLAIT_INLINE void receive(const Cursor<c>& cursor, int length) {
  cursor->filled.wait(cursor.lap());
  if (!c.bulk || length < tile) Mma::share_writes();
}

template <Config c, class Mma>
PLAIT_INLINE void run_mixer(const Params& p, RingMemory<c>& memory, const Segment& segment) {
  Cursor<c> cursor(memory);
  for_chunks<c>(p, segment, [&](int /*token*/, int length) {
    receive<c, Mma>(cursor, length);
    Accumulator scores;
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      const Packed C = load_packed<Lie::upright>(cursor.C(i));
      Mma::begin();
      if (i == 0) Mma::template multiply<Lie::transposed, false>(scores, C, cursor.B(i));
      if (i > 0) Mma::template multiply<Lie::transposed>(scores, C, cursor.B(i));
      Mma::commit();
    }
    Mma::template wait<0>();
    Mma::pin(scores);

#pragma unroll
    for (int unit = 0; unit < c.units; ++unit) {
      const Gates::Mixing* gates = cursor->gates[unit].mixing;
      const auto sum_at = [&](int q) { return gates[q / 2].sum[q % 2]; };
      const float query_sums[2] = {sum_at(Fragment::row(0)), sum_at(Fragment::row(1))};
      Packed mixing;
      Fragment::for_pairs([&](int i) {
        const Gates::Mixing keys = gates[Fragment::column(i) / 2];
        float pair[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float weight = power_of_2(query_sums[i % 2] - keys.sum[j]) * keys.dt[j];
          pair[j] = Fragment::column(i) + j <= Fragment::row(i) ? scores.value[i][j] * weight : 0;
        }
        mixing.word[i] = narrow<c.input>(pair[0], pair[1]);
      });
      Mma::template store<Lie::upright>(cursor.mixing(unit), mixing);
    }
    Mma::share_writes();
    cursor->mixed.arrive_as_warp();
    cursor.next();
  });
}

template <Config c, class Mma>
class Scanner {
 public:
  PLAIT_INLINE Scanner(const Params& p, RingMemory<c>& memory, int unit)
      : p_(p), cursor_(memory), in_block_(unit), unit_(unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = !c.summary && Fragment::row(i) < unit_.channels;
      D_[i] = live ? load_float<c.D>(p_.D.at(unit_.head, unit_.channel + Fragment::row(i))) : 0;
    }
    start(segment);
    round_ahead();
    for_chunks<c>(
        p_, segment,
        [&](int /*token*/, int length) {
          receive<c, Mma>(cursor_, length);
          if constexpr (c.summary) {
            summarise_chunk();
          } else {
            scan_chunk();
          }
          cursor_->done.arrive_as_warp();
          cursor_.next();
        },
        [&](char* slot, const Pool& pool) {
          if constexpr (c.kept != DType::none) state_.store(slot, pool, unit_);
        });
    if (c.summary) state_.store_summary(summary(segment, segment.ordinal), log_decay_);
  }

 private:
  // A large state leaves registers for only two of its panels in 16 bits at a time.
  static constexpr bool rounds_ahead = Mma::asynchronous && c.panels() <= 2 && !c.summary;

  PLAIT_INLINE char* summary(const Segment& segment, int ordinal) const {
    return p_.summaries.at(segment.first_station + ordinal, unit_.index);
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
      state_.advance(summary(segment, i));
  }

  PLAIT_INLINE const Gates& gates() const { return cursor_->gates[in_block_]; }

  PLAIT_INLINE void pin_state() {
#pragma unroll
    for (Accumulator& panel : state_.panels) Mma::pin(panel);
  }

  // Decays S, and returns the left factor of what the chunk adds to it.
  PLAIT_INLINE Packed prepare_update(const Packed& x) {
    Packed weighted;
    Fragment::for_pairs([&](int i) {
      const float* exit = gates().scaling[Fragment::column(i) / 2].exit;
      weighted.word[i] = narrow<c.input>(widen<c.input>(x.word[i], 0) * exit[0],
                                         widen<c.input>(x.word[i], 1) * exit[1]);
    });
    state_.scale(power_of_2(gates().total));
    Mma::pin(weighted);
    pin_state();
    return weighted;
  }

  PLAIT_INLINE void start_update(const Packed& weighted) {
    Mma::begin();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      Mma::template multiply<Lie::upright>(state_.panels[i], weighted, cursor_.B(i));
    }
    Mma::commit();
  }

  PLAIT_INLINE void summarise_chunk() {
    log_decay_ += gates().total;
    start_update(prepare_update(load_packed<Lie::transposed>(cursor_.x(in_block_))));
    Mma::template wait<0>();
    pin_state();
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
      if (i == 0) Mma::template multiply<Lie::transposed, false>(y, rounded_[i], cursor_.C(i));
      if (i > 0) Mma::template multiply<Lie::transposed>(y, rounded_[i], cursor_.C(i));
      if (!rounds_ahead || i + 1 == c.panels()) Mma::commit();
      if (!rounds_ahead && i > 0) Mma::template wait<1>();
    }
    const Packed x = load_packed<Lie::transposed>(cursor_.x(in_block_));
    const Packed weighted = prepare_update(x);
    cursor_->mixed.wait(cursor_.lap());
    Mma::template wait<0>();
    Mma::pin(y);

    start_update(weighted);
    Fragment::for_pairs([&](int i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        y.value[i][j] *= gates().scaling[Fragment::column(i) / 2].entry[j];
        if (c.D != DType::none) y.value[i][j] += D_[i % 2] * widen<c.input>(x.word[i], j);
      }
    });
    Mma::pin(y);

    Mma::begin();
    Mma::template multiply<Lie::transposed>(y, x, cursor_.mixing(in_block_));
    Mma::commit();
    Mma::template wait<1>();
    pin_state();
    round_ahead();
    Mma::template wait<0>();
    Mma::pin(y);

    if constexpr (c.gated()) {
      const Packed z = load_packed<Lie::transposed>(cursor_.z(in_block_));
      Fragment::for_pairs([&](int i) {
        y.value[i][0] *= silu(widen<c.input>(z.word[i], 0));
        y.value[i][1] *= silu(widen<c.input>(z.word[i], 1));
      });
    }
    // A warp overwrites only the channels of x that it alone has read.
    Mma::template store<Lie::transposed>(cursor_.x(in_block_), pack<c.input>(y));
  }

  const Params& p_;
  Cursor<c> cursor_;
  int in_block_;
  Unit<c> unit_;
  Carry<c> state_;
  Packed rounded_[c.panels()];
  float D_[2];
  float log_decay_ = 0;
};

enum class Role { feeder, mixer, scanner };

/// Where the hardware allows, moves registers from the feeders to the scanners.
template <Config c, class Mma, Role role>
PLAIT_INLINE void become() {
  constexpr int at_launch = 65536 / c.threads() / 8 * 8;
  constexpr int shares[2][3] = {{96, 152, 248}, {56, 104, 176}};
  if constexpr (!c.summary) {
    Mma::template change_registers<at_launch, shares[c.units - 1][static_cast<int>(role)]>();
  }
}

template <Config c, class Mma>
PLAIT_INLINE void run_chunked(const Params& p) {
  static_assert(sizeof(RingMemory<c>) <= c.shared_bytes() && c.units <= 2);
  auto& memory = shared<RingMemory<c>>();
  memory.init();
  Mma::share_writes();
  if (c.summary) release_next_kernel();
  const Segment segment = segment_of<c>(p, grid_item());
  __syncthreads();

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(whole_warp, warp_id(), 0);
  constexpr int first_scanner = c.summary ? 4 : 8;
  const bool live = segment.sequence.live;
  if (warp < 4) {
    become<c, Mma, Role::feeder>();
    if (live && warp < 2) Copier<c>(p, memory).run(segment);
    if (live && warp >= 2 && warp - 2 < c.units) run_gater(p, memory, segment, warp - 2);
  } else if (warp < first_scanner) {
    become<c, Mma, Role::mixer>();
    if constexpr (!c.summary) {
      if (live) run_mixer<c, Mma>(p, memory, segment);
      wait_for_previous_kernel();
      if (grid_item() < p.stations) return;
      for_dead_rows(p, grid_item() - p.stations, [&](i64 token) {
        const int item = thread_id() % warpgroup_size;
        const Unit<c> unit(item / tile);
        if (item / tile < c.units && item % tile < unit.channels) {
          store_bits<c.input>(p.out.at(token, unit.head, unit.channel + item % tile), 0);
        }
      });
    }
  } else {
    become<c, Mma, Role::scanner>();
    if (live) Scanner<c, Mma>(p, memory, (warp - first_scanner) / 4).run(segment);
  }
}

}  // namespace plait::ssd
