// A scanner is the warp that carries 16 rows of a KDA state through the chunks, and makes their
// output (kda.cuh). Its accumulators are the left operand of S * K+^T and the right one of Q+ *
// S^T.
#pragma once

#include "device/elements.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

template <auto c>
class KdaScanner {
 public:
  PLAIT_INLINE KdaScanner(const Params& p, KdaStage<c>* ring, int unit)
      : p_(p), ring_(ring), in_block_(unit), state_(p, unit) {}

  PLAIT_INLINE void run(const Segment& segment) {
    state_.start(segment);
    int index = 0;
    int phase = 0;
    const auto take = [&](int token, int length) {
      KdaStage<c>& stage = ring_[index];
      stage.full.wait(phase);
      scan(stage, token, length);
      if (++index < c.stages) return;
      index = 0;
      ++phase;
    };
    for_kda_chunks<c>(p_, segment, take,
                      [&](char* slot, const prefill::Pool& pool) { state_.keep(slot, pool); });
    state_.finish(segment);
  }

 private:
  static constexpr int steps = 4 * c.panels();
  using Square = float[4][2];  // 16 x 16, as a Block is.

  PLAIT_INLINE Square& columns(int step) {
    return reinterpret_cast<Square&>(state_.panels[step / 4].value[step % 4 * 4L]);
  }

  // 16 tokens by 16 channels, as the right operand for either of those as the columns.
  template <bool by_channel>
  static PLAIT_INLINE void load(u32 (&to)[4], const Strip<>* strips, int step) {
    const int down = lane_id() / (by_channel ? 8 : 16) % 2;
    const int across = lane_id() / (by_channel ? 16 : 8) % 2;
    ldmatrix<by_channel>(to,
                         strips[step / 4].address(8 * down + lane_id() % 8, step % 4 * 2 + across));
  }

  // One number for each token, beside pair `i` of a Square.
  static PLAIT_INLINE Floats<2> by_token(const float* numbers, int i) {
    return Floats<2>::read(&numbers[i / 2 * 8 + lane_id() % 4 * 2]);
  }

  static PLAIT_INLINE void pack(u32 (&to)[4], const Square& from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = narrow<c.input>(from[i][0], from[i][1]);
  }

  static PLAIT_INLINE void multiply(Square& to, const u32 (&left)[4], const u32 (&right)[4]) {
    multiply_add<c.input>(to[0], to[1], left, right[0], right[1]);
    multiply_add<c.input>(to[2], to[3], left, right[2], right[3]);
  }

  PLAIT_INLINE void scan(KdaStage<c>& stage, int token, int length) {
    Square recalled = {};
    Square y = {};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      u32 state[4];
      u32 operand[4];
      pack(state, columns(step));
      load<false>(operand, stage.from_start[0], step);
      multiply(recalled, state, operand);
      if constexpr (!c.summary) {
        load<false>(operand, stage.from_start[1], step);
        multiply(y, state, operand);
      }
    }

    u32 written[4];
    solve(written, stage, recalled);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      Square& state = columns(step);
      const auto decays = Floats<4>::read(&stage.decays[16 * step + lane_id() % 4 * 4]);
#pragma unroll
      for (int i = 0; i < 8; ++i) state[i / 2][i % 2] *= decays[i / 4 * 2 + i % 2];
      u32 keys[4];
      load<true>(keys, stage.to_end, step);
      multiply(state, written, keys);
    }
    if constexpr (!c.summary) {
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i / 2][i % 2] *= by_token(stage.query_scales, i / 2)[i % 2];
      const Chunk M = stage.M[lane_id()];
      multiply(y, written, M.word);
    }
    stage.empty.arrive();
    if constexpr (!c.summary) store(y, token, length);
  }

  PLAIT_INLINE void solve(u32 (&written)[4], const KdaStage<c>& stage, Square& recalled) const {
    u32 words[4];
    ldmatrix<true>(words, stage.v[in_block_].address(lane_id() % 8 + lane_id() / 16 * 8,
                                                     warp_id() % 4 * 2 + lane_id() / 8 % 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto scales = by_token(stage.key_scales, i);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        recalled[i][j] = fmaf(-scales[j], recalled[i][j], widen<c.input>(words[i], j));
    }
    u32 residuals[4];
    pack(residuals, recalled);
    Square U = {};
#pragma unroll
    for (int part = T_parts - 1; part >= 0; --part) {
      ldmatrix<false>(
          words, shared_address(
                     &stage.T[part][lane_id() % 8 + lane_id() / 16 * 8 + lane_id() / 8 % 2 * 16]));
      multiply(U, residuals, words);
    }
    pack(written, U);
  }

  // Neighbouring lanes trade pairs, so that each has four channels of a token.
  PLAIT_INLINE void store(const Square& y, u32 token, int length) const {
    const prefill::Unit<c>& unit = state_.unit();
    const bool odd = lane_id() % 2 != 0;
    const int channel = Fragment::first_row() + lane_id() % 2 * 8 + lane_id() / 2 % 2 * 4;
    char* to = p_.out.at(token + lane_id() / 4, static_cast<u32>(unit.head)) +
               2L * (unit.channel + channel);
    u32 words[4];
    pack(words, y);
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 8 * p_.out.stride[0]) {
      const u32 first = transposed_block(words[2L * half]);
      const u32 second = transposed_block(words[2 * half + 1]);
      const u32 traded = __shfl_xor_sync(whole_warp, odd ? first : second, 1);
      const Chunk own{{odd ? traded : first, odd ? second : traded}};
      if (8 * half + lane_id() / 4 < length && channel < unit.channels)
        store_chunk<lesser(c.alignment, 8)>(to, own, 8);
    }
  }

  const Params& p_;
  KdaStage<c>* ring_;
  int in_block_;
  SegmentState<c> state_;
};

}  // namespace plait::delta_prefill
