// A scanner is the warp that carries 16 rows of a KDA state through the chunks, and makes their
// output (kda.cuh). Its accumulators are the left operand of S * K+^T and S * Q+^T, which are one
// product. The chain from one chunk's S to the next is what bounds a head.
#pragma once

#include "device/elements.cuh"
#include "device/wide_wgmma.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

template <auto c, class Mma>
class KdaScanner {
 public:
  PLAIT_INLINE KdaScanner(const Params& p, KdaRing<c>& ring, int unit)
      : p_(p), ring_(ring), state_(p, unit) {
    const Panel v = ring.operands[0].v[cluster_rank<c>() * c.units + unit].panel();
    own_block_ = opaque(detail::block_address<false>(v, 0, warp_id() % 4));
    own_row_ = opaque(v.at(own_token(), own_channel() / 8));
  }

  PLAIT_INLINE void run(const Segment& segment) {
    state_.start(segment);
    state_.template pin<Mma>();
    prefill::walk<!c.summary>(
        p_, segment.sequence, segment.begin, segment.end, kda_chunk,
        [&](int token, int length) { scan(token, length); },
        [&](char* slot, const prefill::Pool& pool) { state_.keep(slot, pool); });
    state_.finish(segment);
    ring_.drain(turn_);
  }

 private:
  using Operands = KdaOperands<c>;
  using Square = WideAccumulator<kda_chunk>;
  /// A column for each row of `from_start`.
  using Projection = WideAccumulator<Operands::kinds * kda_chunk>;
  using State = WideAccumulator<c.panels() * tile_size>;
  static constexpr int steps = 4 * c.panels();
  /// Whether there are registers to read all of a chunk's decays at once.
  static constexpr bool holds_decays = Mma::asynchronous && c.panels() <= 2;

  PLAIT_INLINE State& state() { return reinterpret_cast<State&>(state_.panels); }

  // Sixteen columns of an accumulator, as a left operand.
  template <class Wide>
  static PLAIT_INLINE Chunk pack(const Wide& from, int step = 0) {
    Chunk to;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float(&pair)[2] = from.value[2 * step + i / 2][i % 2];
      to.word[i] = narrow<c.input>(pair[0], pair[1]);
      if (Mma::asynchronous) to.word[i] = pin_register(to.word[i]);
    }
    return to;
  }

  template <bool transpose = false>
  static PLAIT_INLINE Chunk load(u32 address) {
    Chunk words;
    ldmatrix<transpose>(words.word, address);
    return words;
  }

  // To sixteen columns of an accumulator, on mma.sync.
  template <class Wide>
  static PLAIT_INLINE void multiply(Wide& to, int step, const Chunk& left, const Chunk& right) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& columns = to.value[2 * step + i];
      multiply_add<c.input>(columns[0], columns[1], left.word, right.word[2L * i],
                            right.word[2 * i + 1]);
    }
  }

  // In a cluster an address also holds the block's rank, for which a descriptor has no room.
  static PLAIT_INLINE u32 in_block(const void* pointer) {
    return c.clustered ? shared_address(pointer) % (1 << 18) : shared_address(pointer);
  }

  // The descriptor of M. Unswizzled quarters are 128 bytes apart along the sum, and 256 across.
  static PLAIT_INLINE u64 quarters(const Chunk* matrix) {
    return u64{16} << 32 | ((in_block(matrix) >> 4) + (8 << 16));
  }

  // What a chunk's products are scaled by, and solved with.
  struct Factors {
    Chunk v, T[T_parts];
    Floats<4> key_scales, query_scales;
  };

  PLAIT_INLINE Floats<4> read_decays(int stage, int step) const {
    return Floats<4>::read(&ring_.controls[stage].decays[16 * step + thread_ % 4 * 4]);
  }

  PLAIT_INLINE Floats<4> read_scales(int stage, int kind) const {
    return Floats<4>::read(&ring_.controls[stage].scales[kind][thread_ % 4 * 4]);
  }

  PLAIT_INLINE void acquire(KdaTurn<c> turn) {
    ring_.controls[turn.stage].full.wait(turn.phase);
#pragma unroll
    for (int step = 0; holds_decays && step < steps; ++step)
      decays_[step] = read_decays(turn.stage, step);
  }

  PLAIT_INLINE void decay(int stage, int step) {
    const Floats<4> decays = holds_decays ? decays_[step] : read_decays(stage, step);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      state().value[2 * step + i / 4][i / 2 % 2][i % 2] *= decays[i / 4 * 2 + i % 2];
  }

  PLAIT_INLINE Factors read_factors(int stage) const {
    const KdaControl<c>& control = ring_.controls[stage];
    Factors factors;
    factors.v = load<true>(own_block_ + stage * sizeof(Operands));
    factors.key_scales = read_scales(stage, 0);
#pragma unroll
    for (int part = 0; part < T_parts; ++part)
      factors.T[part] = load(shared_address(&control.matrices[part][thread_ % warp_size]));
    return factors;
  }

  PLAIT_INLINE void scan(int token, int length) {
    const int stage = turn_.stage;
    acquire(turn_);
    turn_.advance(1);

    Projection projection;
    project_and_decay(projection, stage);
    Factors factors = read_factors(stage);
    Mma::template wait<0>();
    projection.pin();
    if constexpr (!c.summary) factors.query_scales = read_scales(stage, 1);

    Square y;
    const Chunk written = solve(y, projection, factors);
    start_update(y, written, stage);
    if constexpr (!c.summary) store(transposed(pack(y), stage), token, length);
    Mma::template wait<0>();
    state().pin();
    ring_.release(stage);
  }

  // Starts the projection of S as it was, and decays it.
  PLAIT_INLINE void project_and_decay(Projection& to, int stage) {
    const auto& strips = ring_.operands[stage].from_start;
    if constexpr (Mma::asynchronous) {
      Chunk rounded[steps];
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        rounded[step] = pack(state(), step);
        decay(stage, step);
      }
      state().pin();
      const SwizzledMatrix<Operands::kinds * kda_chunk> right{in_block(strips)};
      Mma::begin();
      wgmma<c.input, Major::column, false>(to, rounded[0], right.along_rows(0));
#pragma unroll
      for (int step = 1; step < steps; ++step)
        wgmma<c.input, Major::column, true>(to, rounded[step], right.along_rows(step));
      Mma::commit();
      // It waits for nothing, but shows ptxas that S is free. Or that would wait for everything.
      Mma::template wait<1>();
    } else {
      to = {};
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const Chunk rounded = pack(state(), step);
#pragma unroll
        for (int kind = 0; kind < Operands::kinds; ++kind)
          multiply(to, kind, rounded, load(Operands::template block<false>(strips, kind, step)));
        decay(stage, step);
      }
    }
  }

  // Returns U^T, and leaves S * Q+^T in `y`. The product with T is too short to gain from wgmma.
  static PLAIT_INLINE Chunk solve(Square& y, Projection& projection, const Factors& factors) {
    Square residuals;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto own = [&](auto& from, int kind = 0) -> float& {
        return from.value[2 * kind + i / 4][i / 2 % 2][i % 2];
      };
      const int column = i / 4 * 2 + i % 2;
      own(residuals) = fmaf(-factors.key_scales[column], own(projection),
                            widen<c.input>(factors.v.word[i / 2], i % 2));
      if constexpr (!c.summary) own(y) = own(projection, 1) * factors.query_scales[column];
    }
    const Chunk words = pack(residuals);
    Square U = {};
#pragma unroll
    for (int part = T_parts - 1; part >= 0; --part) multiply(U, 0, words, factors.T[part]);
    return pack(U);
  }

  // `y` is complete when it returns.
  PLAIT_INLINE void start_update(Square& y, const Chunk& written, int stage) {
    const Chunk* M = ring_.controls[stage].matrices[M_panel];
    const auto& keys = ring_.operands[stage].to_end;
    if constexpr (Mma::asynchronous) {
      if constexpr (!c.summary) y.pin();
      Mma::begin();
      if constexpr (!c.summary) {
        wgmma<c.input, Major::column, true>(y, written, quarters(M));
        Mma::commit();
      }
      wgmma<c.input, Major::row, true>(state(), written,
                                       SwizzledMatrix<kda_chunk>{in_block(keys)}.down_columns(0));
      Mma::commit();
      Mma::template wait<1>();
      if constexpr (!c.summary) y.pin();
    } else {
      if constexpr (!c.summary)
        multiply(y, 0, written, load(shared_address(&M[thread_ % warp_size])));
#pragma unroll
      for (int step = 0; step < steps; ++step)
        multiply(state(), step, written, load<true>(Operands::template block<true>(keys, 0, step)));
    }
  }

  // Through the warp's part of v's place, so that each lane has eight channels of a token.
  PLAIT_INLINE Chunk transposed(const Chunk& y, int stage) const {
    const u32 in_ring = stage * sizeof(Operands);
    __syncwarp();
    stmatrix<true>(own_block_ + in_ring, y.word);
    __syncwarp();
    return load_shared_chunk(own_row_ + in_ring);
  }

  PLAIT_INLINE void store(const Chunk& row, u32 token, int length) const {
    const prefill::Unit<c>& unit = state_.unit();
    if (own_token() < length && (c.head_dim % tile_size == 0 || own_channel() < unit.channels)) {
      char* first = p_.out.at(token + own_token(), static_cast<u32>(unit.head));
      store_chunk<c.alignment>(first + 2L * (unit.channel + own_channel()), row);
    }
  }

  // Eight lanes have every other token, or they would meet in shared memory's banks.
  PLAIT_INLINE int own_token() const {
    return (thread_ & 16) / 2 + thread_ % 8 / 2 * 2 + thread_ / 8 % 2;
  }
  PLAIT_INLINE int own_channel() const { return thread_ / 32 * 16 + thread_ % 2 * 8; }

  const Params& p_;
  KdaRing<c>& ring_;
  SegmentState<c> state_;
  KdaTurn<c> turn_;
  /// In the warpgroup. ptxas would otherwise read it from a special register, which is slow.
  u32 thread_ = opaque(threadIdx.x % warpgroup_size);
  Floats<4> decays_[steps];
  u32 own_block_, own_row_;  ///< The lane's addresses in the first stage's v.
};

}  // namespace plait::delta_prefill
