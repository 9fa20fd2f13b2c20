// A preparer is the warp that makes all of a KDA chunk that needs no state (kda.cuh).
//
// It takes 16 channels to a step, laid out as tensor cores take them: a lane has four channels of
// one token in each half of the chunk. A product with a triangle of ones sums the log decays over
// the tokens. With s the sums within a half, and g those from the chunk's start:
//
//   right = k * exp(-s)                 K+ = k * exp(g)      K- = right * exp(what is left)
//   k . k, first half's columns:        K+ * right^T
//   k . k, within the second half:      (k * exp(s)) * right^T
//
// and the same for q . k. So no exponent is positive by more than eight tokens' worth.
//
// In a cluster each preparer has a helper, a warp that loads its chunks and takes half the steps.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/kda_gates.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_load.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_solve.cuh"

namespace plait::delta_prefill {

template <auto c, class Mma>
class KdaPreparer {
 public:
  PLAIT_INLINE KdaPreparer(const Params& p, KdaRing<c>& ring, GateOffsets<c>& offsets)
      : p_(p), ring_(ring), loader_(p, ring), offsets_(offsets) {}

  /// `warp` counts the block's preparers, and then their helpers.
  PLAIT_INLINE void run(const Segment& segment, int warp) {
    constexpr int turns = c.preparers * c.cluster_blocks();
    const bool helper = c.clustered && warp >= c.preparers;
    const bool loads = helper || !c.clustered;
    KdaTurn<c> next_turn{warp % c.preparers * c.cluster_blocks() + cluster_rank<c>()};
    KdaCursor<c> next(p_, segment);
    next.advance(p_, segment, next_turn.stage);
    const auto request_next = [&] {
      if (loads && next.length() > 0)
        loader_.request(next_turn, segment.sequence.first + next.position(), next.length());
    };
    request_next();
    const LogDecays<c> log_decays(p_.gates, head_);
    log_decays.find_offsets(offsets_, p_.gates, head_);

    while (next.length() > 0) {
      const KdaTurn<c> turn = next_turn;
      token_ = segment.sequence.first + next.position();
      length_ = next.length();
      next.advance(p_, segment, turns);
      next_turn.advance(turns);
      KdaControl<c>& control = ring_.controls[turn.stage];
      if (c.gates.beta != DType::none && !helper) prefetch_line(beta_address());
      // Or it might take an earlier use of the stage for this one.
      if (!loads) ring_.wait_until_free(turn);

      Products products;
      decay_chunk(turn, helper ? own_steps : 0, log_decays, products);
      if (helper) {
        products.hand_over(control);
        Mma::fence_proxy_async();
        control.helped.arrive();
      }
      // Any sooner, and it would be spilled, which waits for the load.
      Pending<c.gates.beta> beta{};
      if (!helper) {
        beta.address = beta_address();
        beta.fetch();
      }
      request_next();
      if (helper) continue;
      if constexpr (c.clustered) {
        control.helped.wait(turn.phase);
        products.add_helpers(control);
      }
      __syncwarp();
      exponentiate(control.decays);
      solve_chunk<c>(control, products, p_.gates.beta_of(c.gates, beta.value()), p_.gates.scale);
      Mma::fence_proxy_async();
      ring_.publish(turn.stage);
    }
  }

 private:
  static constexpr DType bf16 = DType::bfloat16;
  using Operands = KdaOperands<c>;
  using Products = KdaProducts<c>;
  using Split = Parts<bf16, c.pair_parts()>;
  static constexpr int kinds = Operands::kinds;
  /// Of eight rows each, in `from_start`.
  static constexpr int groups = 2 * kinds;
  /// Steps whose loads go together, and whose arithmetic then overlaps.
  static constexpr int batch = 2;
  static constexpr int own_steps = (c.clustered ? 2 : 4) * c.panels();
  static_assert(c.bulk || !c.clustered, "a helper's loads must reach its preparer");

  /// Left operands that sum the log decays of the tokens that exist.
  struct Summers {
    u32 within_halves[4];
    /// g in the second half; then g[last] on every row, times `log_scale` or the shift would swamp
    /// it.
    u32 second_and_whole[4];
    float shifts[4];  ///< What the sums start from.
  };

  /// The lane's addresses for the steps of a batch.
  struct Place {
    u32 first_block, first_to_end;  ///< Those of the chunk's first step.
    u32 first_decays, first;        ///< The batch's first step, and its place in `decays`.

    PLAIT_INLINE u32 in_panel(u32 block, int step) const {
      return (block ^ first % 4 * 32) ^ step * 32;
    }
    PLAIT_INLINE u32 from_start(int step, int row_block) const {
      return in_panel(first_block, step) + first / 4 * sizeof(Operands::from_start[0]) +
             row_block * 8 * 128;
    }
    PLAIT_INLINE u32 to_end(int step) const {
      return in_panel(first_to_end, step) + first / 4 * sizeof(Operands::to_end[0]);
    }
    PLAIT_INLINE float* decays(int step) const {
      return static_cast<float*>(__cvta_shared_to_generic(first_decays + 64 * step));
    }
  };

  // Of token `lane % 16`. Past the chunk's end any will do, since keys of zeros write nothing.
  PLAIT_INLINE const char* beta_address() const {
    return p_.gates.beta.at(0, token_ + lesser(lane_id() % kda_chunk, length_ - 1), head_);
  }

  /// A step's gates, transposed: pair i has tokens 8 * (i % 2) + lane % 4 * 2 onwards, of channel
  /// 8 * (i / 2) + lane / 4.
  using GatePairs = Elements<c.gates.decay, 1>[4][2];

  // For gates that the loader does not bring.
  PLAIT_INLINE void gather(GatePairs (&to)[batch], int first_step) const {
    const View<4>& view = p_.gates.decay;
#pragma unroll
    for (int i = 0; i < 8 * batch; ++i) {
      const u32 token = lesser(i / 2 % 2 * 8 + lane_id() % 4 * 2 + i % 2, length_ - 1);
      const u32 channel = lesser(16 * first_step + i / 4 * 8 + lane_id() / 4, c.dstate - 1);
      to[i / 8][i / 2 % 4][i % 2].fetch(view.at(0, token_ + token, head_, channel));
    }
  }

  PLAIT_INLINE Summers summers() const {
    const int row = lane_id() / 4;
    const int column = lane_id() % 4 * 2;
    const auto up_to = [&](int last, float weight) {
      return narrow<DType::float16>(column <= last ? weight : 0, column < last ? weight : 0);
    };
    const u32 first = up_to(lesser(row, length_ - 1), 1 / log_scale);
    const u32 second = up_to(lesser(row, length_ - 9), 1 / log_scale);
    // Or ptxas would copy constants and equal words into place before every product.
    return {{opaque(first), opaque(0U), opaque(0U), opaque(second)},
            {opaque(up_to(length_ - 1, 1 / log_scale)), opaque(up_to(length_ - 1, 1)),
             opaque(second), opaque(up_to(length_ - 9, 1))},
            {opaque(decay_shift), opaque(decay_shift), opaque(decay_shift), opaque(decay_shift)}};
  }

  PLAIT_INLINE void decay_chunk(KdaTurn<c> turn, int first_step, const LogDecays<c>& log_decays,
                                Products& products) const {
    const Operands& operands = ring_.operands[turn.stage];
    const KdaControl<c>& control = ring_.controls[turn.stage];
    const Summers sum = summers();
    const u32 own_block = opaque(operands.from_start[0].panel().at(
        lane_id() % 8 + lane_id() / 8 % 2 * 8 * kinds, lane_id() / 16));
    const u32 own_to_end = opaque(Operands::template block<true>(operands.to_end, 0, 0));
    const u32 own_decays = opaque(shared_address(&control.decays[lane_id() % 4 * 4]));
    const u32 own_offsets = opaque(shared_address(&offsets_.value[lane_id() / 4 * 2]));
    GatePairs gathered[batch];
    if constexpr (!c.dense_decays) gather(gathered, first_step);
    loader_.wait(turn);
#pragma unroll 1
    for (u32 done = 0; done < own_steps; done += batch) {
      const u32 first = first_step + done;
      const Place place{own_block, own_to_end, pin_register(own_decays + 64 * first), first};
      u32 logs[batch][4];
      u32 given[batch][kinds][4];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if constexpr (c.dense_decays) ldmatrix<true>(logs[i], place.to_end(i));
        Floats<2> offsets;
        if constexpr (c.gates.dt_bias != DType::none)
          offsets = Floats<2>::read(__cvta_shared_to_generic(own_offsets + 64 * (first + i)));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto gate = [&](int k) {
            return c.dense_decays ? widen<c.gates.decay>(logs[i][j], k) : gathered[i][j][k][0];
          };
          logs[i][j] = log_decays.pair(gate(0), gate(1), offsets[j / 2]);
        }
      }
      if constexpr (!c.dense_decays) gather(gathered, first + batch);
#pragma unroll
      for (int i = 0; i < batch * kinds; ++i) {
        ldmatrix<false>(given[i / kinds][i % kinds], place.from_start(i / kinds, i % kinds));
      }
      __syncwarp();  // Other lanes write where this one has read.
#pragma unroll
      for (int i = 0; i < batch; ++i) decay_step(place, i, sum, logs[i], given[i], products);
    }
  }

  PLAIT_INLINE void decay_step(const Place& place, int step, const Summers& sum,
                               const u32 (&logs)[4], const u32 (&given)[kinds][4],
                               Products& products) const {
    Split left[kinds][4];
    Split left_second[4] = {};
    Split right[2][2];
    u32 from_start[kinds][4];
    u32 to_end[4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {  // Eight channels each.
      float s[2][2] = {{sum.shifts[0], sum.shifts[1]}, {sum.shifts[2], sum.shifts[3]}};
      float g[2] = {sum.shifts[0], sum.shifts[1]};
      float whole[2] = {sum.shifts[2], sum.shifts[3]};
      multiply_add<DType::float16>(s[0], s[1], sum.within_halves, logs[2L * side],
                                   logs[2 * side + 1]);
      multiply_add<DType::float16>(g, whole, sum.second_and_whole, logs[2L * side],
                                   logs[2 * side + 1]);
      if (lane_id() < 4) Floats<2>::of(whole).write(place.decays(step) + 2L * side);

      float values[groups][2] = {};
#pragma unroll
      for (int i = 0; i < groups; ++i) {
        const u32* two = &given[i / 2][2L * side];
        multiply_add<c.input>(products.plain[i][0], products.plain[i][1], two, two[i % 2]);
        values[i][0] = widen<c.input>(two[i % 2], 0);
        values[i][1] = widen<c.input>(two[i % 2], 1);
      }

      const auto each = [](const float(&exponents)[2], float sign) {
        return Floats<2>::of({power_of_2(sign * exponents[0]), power_of_2(sign * exponents[1])});
      };
      const Floats<2> since_start[2] = {each(s[0], 1), each(g, 1)};
      const Floats<2> since_middle = each(s[1], 1);
#pragma unroll
      for (int i = 0; i < groups; ++i) {
        const float x = values[i][0] * since_start[i / kinds][0];
        const float y = values[i][1] * since_start[i / kinds][1];
        const Split& pair = left[i / 2][2 * side + i % 2] = Split::of(x, y);
        from_start[i / 2][2 * side + i % 2] =
            stays_shifted<c> ? pair.part[0] : narrow<c.input>(x * unshift, y * unshift);
        if (i >= kinds) {
          left_second[2 * side + i - kinds] =
              Split::of(values[i][0] * since_middle[0], values[i][1] * since_middle[1]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<2> inverse = each(s[half], -1);
        const float x = values[half * kinds][0] * inverse[0];
        const float y = values[half * kinds][1] * inverse[1];
        right[half][side] = Split::of(x, y);
        // The last token's lanes have the decay from this half's start to the chunk's end.
        const auto rest = [&](int j) {
          return from_row((half == 0 ? since_start[1] : since_middle)[j], 7);
        };
        to_end[2 * side + half] = narrow<c.input>(x * rest(0), y * rest(1));
      }
    }

#pragma unroll
    for (int i = 0; i < kinds; ++i) {
      multiply_add(products.by_first[2L * i], products.by_first[2 * i + 1], left[i], right[0][0],
                   right[0][1]);
      stmatrix(place.from_start(step, i), from_start[i]);
    }
    multiply_add(products.by_second[0], products.by_second[1], left_second, right[1][0],
                 right[1][1]);
    stmatrix(place.to_end(step), to_end);
  }

  // From what `second_and_whole` gave.
  static PLAIT_INLINE void exponentiate(float (&decays)[c.panels() * tile_size]) {
#pragma unroll
    for (int first = 0; first < c.panels() * tile_size; first += 4 * warp_size) {
      const int n = first + 4 * lane_id();
      if (c.panels() % 2 != 0 && n >= c.panels() * tile_size) continue;
      const auto logs = Floats<4>::read(&decays[n]);
      const auto decay = [&](int i) {
        return power_of_2(fmaf(logs[i], 1 / log_scale, -decay_shift / log_scale));
      };
      Floats<4>::of({decay(0), decay(1), decay(2), decay(3)}).write(&decays[n]);
    }
  }

  const Params& p_;
  KdaRing<c>& ring_;
  KdaLoader<c> loader_;
  GateOffsets<c>& offsets_;
  u32 head_ = prefill::Unit<c>(0).head;
  u32 token_ = 0;
  int length_ = 0;
};

}  // namespace plait::delta_prefill
