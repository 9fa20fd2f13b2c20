// A preparer is the warp that makes all of a KDA chunk that needs no state (kda.cuh). It takes 64
// channels at a time. A lane has four of them for eight tokens, and so sums its own decays.
//
// Within those eight, exp(g[i] - g[j]) is a product of exp(g[i]) and exp(-g[j]). With 2^108 moved
// from one factor to the other, both stay inside bf16's range while no decay is under 2^-27. From
// one eight to the next, the factors are the decays to and from their boundary.
#pragma once

#include "device/elements.cuh"
#include "device/reduce.cuh"
#include "ops/delta/gated_delta_rule_prefill/invert.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

/// A preparer's own shared memory.
template <auto c>
struct KdaScratch {
  struct Factors {
    Strip<> left[2];  ///< k, then q, times exp(g).
    Strip<> right;    ///< k times exp(-g).
    Strip<8> to_middle;
  };
  union {
    Factors factors[c.pair_parts()];
    DiagonalBlock N;
  };
  alignas(8) float rates[kda_chunk];  ///< beta, times the scale of k.
};

/// The base-2 logarithms of one head's decays, for a lane's four channels.
template <auto c>
class LogDecays {
 public:
  static constexpr float least = -27;

  PLAIT_INLINE LogDecays(const delta::Gates& gates, float A_log, const float (&bias)[4])
      : rate_(exponential(A_log)),
        slope_(c.gates.bounded ? -rate_ * log2_e : log2_e),
        bound_(gates.lower_bound * log2_e) {
#pragma unroll
    for (int j = 0; j < 4; ++j) offsets_[j] = slope_ * bias[j];
  }

  PLAIT_INLINE float operator()(float given, int channel) const {
    return max_or_nan(unclamped(given, channel), least);
  }

 private:
  PLAIT_INLINE float unclamped(float given, int channel) const {
    if (c.gates.linear) return log_2(given);
    if (!c.gates.raw_decay) return given * log2_e;
    const float x = fmaf(given, slope_, offsets_[channel]);
    const float power = power_of_2(x);
    if (c.gates.bounded) return quotient(bound_, 1 + power);
    const float series = power * fmaf(power, fmaf(power, log2_e / 3, -log2_e / 2), log2_e);
    return -rate_ * selected(x < -5, series, selected(x > 24, x, log_2(1 + power)));
  }

  float rate_, slope_, bound_, offsets_[4];
};

template <auto c>
class KdaPreparer {
 public:
  PLAIT_INLINE KdaPreparer(const Params& p, KdaStage<c>* ring, KdaScratch<c>& scratch)
      : p_(p), ring_(ring), scratch_(scratch) {}

  PLAIT_INLINE void run(const Segment& segment, int index) {
    const int end = segment.sequence.first + segment.end;
    A_log_ = load_float<c.gates.A_log>(p_.gates.A_log.at(head_));
    int chunk = 0;
    const auto take = [&](int token, int length) {
      const int own = chunk++;
      if (own != index) return;
      index += c.preparers;
      token_ = token;
      length_ = length;
      prepare(ring_[own % c.stages], own / c.stages, end);
    };
    for_kda_chunks<c>(p_, segment, take, [](char* /*state*/, const prefill::Pool& /*pool*/) {});
  }

 private:
  static constexpr DType bf16 = DType::bfloat16;
  static constexpr float shift = 108;
  /// It keeps the products across the middle from overflowing.
  static constexpr float middle_scale = 0x1p-18F;
  using Inputs = Elements<c.input, 4>;
  using Split = Parts<bf16, c.pair_parts()>;

  /// k . k and q . k within the first eight tokens, from the second to the first, and within those.
  struct Products {
    float keys[3][2] = {}, scores[3][2] = {};
  };

  static PLAIT_INLINE u32 first_own() { return threadIdx.x / 16 % 2 * 8; }
  static PLAIT_INLINE u32 channel(int panel) { return panel * tile_size + threadIdx.x % 16 * 4; }
  static PLAIT_INLINE bool exists(int panel) {
    return c.dstate % tile_size == 0 || channel(panel) < c.dstate;
  }
  PLAIT_INLINE u32 group() const { return head_ / c.heads_per_group; }
  PLAIT_INLINE int own_tokens() const { return length_ - static_cast<int>(first_own()); }

  // What does not exist is zero.
  template <class Row, class Fetch>
  PLAIT_INLINE void fetch_rows(Row (&rows)[8], const char* address, i64 stride, int panel,
                               Fetch fetch) const {
    address += (token_ + first_own()) * stride;
    if (c.dstate % tile_size == 0 && length_ == kda_chunk) {
#pragma unroll
      for (int i = 0; i < 8; ++i, address += stride) fetch(rows[i] = {}, address);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, address += stride) {
      rows[i] = {};
      if (exists(panel) && i < own_tokens()) fetch(rows[i], address);
    }
  }

  PLAIT_INLINE void fetch_inputs(Inputs (&rows)[8], const View<3>& view, int panel) const {
    fetch_rows(rows, view.at(0, group()) + 2L * channel(panel), view.stride[0], panel,
               [](Inputs& row, const char* from) {
                 const Chunk chunk = load_chunk<lesser(c.alignment, 8)>(from, 8);
                 row = {{chunk.word[0], chunk.word[1]}};
               });
  }

  PLAIT_INLINE void fetch_decays(int panel) {
    const View<4>& view = p_.gates.decay;
    const i64 along = c.dense_decays ? size_of(c.gates.decay) : view.stride[3];
    fetch_rows(decays_, view.at(0, 0, head_) + channel(panel) * along, view.stride[1], panel,
               [&](auto& row, const char* from) {
                 if constexpr (c.dense_decays) return row.fetch(from);
                 row.gather(from, along);
               });
    const View<2>& bias = p_.gates.dt_bias;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      biases_[j] = {};
      if (exists(panel)) biases_[j].fetch(bias.at(head_, channel(panel) + j));
    }
  }

  // This warp's next chunk, to L2. A lane takes every other line of a token.
  PLAIT_INLINE void prefetch(int end) const {
    const u32 token = token_ + kda_chunk * c.preparers + lane_id() / 2;
    if (static_cast<int>(token) >= end) return;
    const auto lines = [](const char* first, int bytes) {
#pragma unroll
      for (int offset = 0; offset < bytes; offset += 256)
        prefetch_line(first + lesser(offset + lane_id() % 2 * 128, bytes - 1));
    };
    lines(p_.B.at(token, group()), 2 * c.dstate);
    if (!c.summary) lines(p_.C.at(token, group()), 2 * c.dstate);
    if (c.dense_decays)
      lines(p_.gates.decay.at(0, token, head_), c.dstate * size_of(c.gates.decay));
  }

  PLAIT_INLINE void request_values(KdaStage<c>& stage) const {
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const prefill::Unit<c> unit(i);
      const u32 chunk = lane_id() % 8;
      const char* first = p_.x.at(token_, head_);
      const char* from = first + lane_id() / 8 * p_.x.stride[0] + 2L * (unit.channel + 8 * chunk);
#pragma unroll
      for (int token = lane_id() / 8, turn = 0; turn < 4; ++turn, token += 4) {
        const bool live = token < length_ && static_cast<int>(8 * chunk) < unit.channels;
        copy_chunk<c.alignment>(stage.v[i].address(token, chunk), from, live ? 16 : 0, first);
        from += 4 * p_.x.stride[0];
      }
    }
    commit_copies();
  }

  PLAIT_INLINE void prepare(KdaStage<c>& stage, int phase, int end) {
    fetch_decays(0);
    Elements<c.gates.beta, 1> betas[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = 8 * half + lane_id() / 4;
      if (token < length_) betas[half].fetch(p_.gates.beta.at(0, token_ + token, head_));
    }
    prefetch(end);
    if (phase > 0) stage.empty.wait(phase - 1);
    request_values(stage);

    Products products;
    float squares[8] = {};
#pragma unroll 1
    for (int panel = 0; panel < c.panels(); ++panel) {
      decay_panel(stage, panel, squares);
      __syncwarp();
      multiply(products);
      __syncwarp();
    }
    if constexpr (!c.summary) {
      team_sums<16>(squares, [&](int i, float sum) {
        stage.query_scales[first_own() + i] = p_.gates.scale * delta::unit_scale(c.gates, sum);
      });
    }
    solve(stage, products, betas);
    wait_for_own_copies();
    stage.full.arrive();
  }

  template <class Strip>
  static PLAIT_INLINE char* own_place(Strip& strip, u32 token) {
    return strip.at(token, threadIdx.x % 16 / 2) + threadIdx.x % 2 * 8;
  }

  // Stores `values` times `factors` for the scanners.
  static PLAIT_INLINE void publish(Strip<>& strip, int i, const float (&values)[4],
                                   const float (&factors)[4]) {
    float scaled[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) scaled[j] = values[j] * factors[j];
    Inputs::of(scaled).write(own_place(strip, first_own() + i));
  }

  template <class Choose>
  PLAIT_INLINE void keep_factor(u32 token, const float (&values)[4], Choose choose) const {
    for_parts<bf16, c.pair_parts()>(values, [&](int part, const auto& rounded) {
      rounded.write(own_place(choose(scratch_.factors[part]), token));
    });
  }

  // The sums of the log decays, from the lane's first token on.
  PLAIT_INLINE void sum_decays(float (&sums)[8][4]) {
    float bias[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) bias[j] = biases_[j][0];
    const LogDecays<c> log_decay(p_.gates, A_log_, bias);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float live = i < own_tokens() ? 1 : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[i][j] = fmaf(log_decay(decays_[i][j], j), live, i == 0 ? 0 : sums[i - 1][j]);
    }
  }

  PLAIT_INLINE void decay_panel(KdaStage<c>& stage, int panel, float (&squares)[8]) {
    Inputs keys[8];
    Inputs queries[8];
    fetch_inputs(keys, p_.B, panel);
    if (!c.summary) fetch_inputs(queries, p_.C, panel);
    issue_loads_now();
    float sums[8][4];
    sum_decays(sums);
    if (panel + 1 < c.panels()) fetch_decays(panel + 1);

    const bool second = first_own() > 0;
    float from_start[4];
    float to_middle[4];
    float to_end[4];
    float whole[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float other = __shfl_xor_sync(whole_warp, sums[7][j], 16);
      const float across = power_of_2(other);
      const float onward = power_of_2(shift + sums[7][j]);
      from_start[j] = (second ? across : 1) * 0x1p-108F;
      to_middle[j] = onward * middle_scale;
      to_end[j] = onward * (second ? 1 : across);
      whole[j] = power_of_2(sums[7][j] + other);
    }
    const u32 n = channel(panel) + (second ? 2 : 0);
    Floats<2>::of({second ? whole[2] : whole[0], second ? whole[3] : whole[1]})
        .write(&stage.decays[n / 16 * 16 + n % 8 * 2 + n / 8 % 2 * 2]);

#pragma unroll
    for (int i = 0; i < 8; ++i) {
      keys[i].pin();
      if (!c.summary) queries[i].pin();
      float left[2][4];
      float right[4];
      float middle[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float exponent = shift + sums[i][j];
        const float decay = power_of_2(exponent);
        left[0][j] = keys[i][j] * decay;
        left[1][j] = queries[i][j] * decay;
        right[j] = keys[i][j] * power_of_2(-exponent);
        middle[j] = right[j] * to_middle[j];
        if (c.gates.l2_norm) squares[i] = fmaf(queries[i][j], queries[i][j], squares[i]);
      }
#pragma unroll
      for (int which = 0; which < (c.summary ? 1 : 2); ++which) {
        keep_factor(
            first_own() + i, left[which], [&](auto& to) -> auto& { return to.left[which]; });
        publish(stage.from_start[which][panel], i, left[which], from_start);
      }
      keep_factor(
          first_own() + i, right, [](auto& to) -> auto& { return to.right; });
      if (!second)
        keep_factor(
            i, middle, [](auto& to) -> auto& { return to.to_middle; });
      publish(stage.to_end[panel], i, right, to_end);
    }
  }

  // A left operand is eight tokens' k over their q.
  PLAIT_INLINE void multiply(Products& to) const {
    const u32 lane = lane_id();
    Split middle[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Split left[2][4];
      Split right[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ldmatrix<false>(left[half], [&](int part) {
          return scratch_.factors[part].left[c.summary ? 0 : lane / 8 % 2].address(
              8 * half + lane % 8, 2 * step + lane / 16);
        });
      }
      ldmatrix<false>(right, [&](int part) {
        return scratch_.factors[part].right.address(lane % 16, 2 * step + lane / 16);
      });
      if (step % 2 == 0) {
        ldmatrix<false>(middle, [&](int part) {
          return scratch_.factors[part].to_middle.address(lane % 8, 2 * step + lane / 8);
        });
      }
      multiply_add(to.keys[0], to.scores[0], left[0], right[0], right[2]);
      multiply_add(to.keys[1], to.scores[1], left[1], middle[step % 2 * 2L],
                   middle[step % 2 * 2 + 1]);
      multiply_add(to.keys[2], to.scores[2], left[1], right[1], right[3]);
    }
  }

  template <class Betas>
  PLAIT_INLINE void solve(KdaStage<c>& stage, const Products& products, Betas& betas) const {
    const int row = lane_id() / 4;
    const int column = lane_id() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* pair = products.keys[2L * half];
      const float squares = selected(row % 2 == 0, pair[0], pair[1]);
      // A key of zeros writes nothing, but its scale of 1,000 could overflow fp16 on the way.
      const float scale = c.gates.l2_norm && squares == 0 ? 0 : delta::unit_scale(c.gates, squares);
      betas[half].pin();
      const float beta = 8 * half + row < length_ ? p_.gates.beta_of(c.gates, betas[half][0]) : 0;
      if (column == row / 2 * 2) {
        stage.key_scales[8 * half + row] = scale;
        scratch_.rates[8 * half + row] = beta * scale;
      }
    }
    __syncwarp();

    Block N{};
    Chunk M{};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int own_row = (i == 0 ? 0 : 8) + row;
      const float unshift = i == 1 ? 0x1p-108F / middle_scale : 1;
      const auto rates = Floats<2>::read(&scratch_.rates[i / 2 * 8 + column]);
      float scores[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        N.value[i + i / 2][j] =
            products.keys[i][j] * unshift * -stage.key_scales[own_row] * rates[j];
        if (c.summary) continue;
        scores[j] = selected(i == 1 || column + j <= row,
                             products.scores[i][j] * unshift * stage.query_scales[own_row], 0);
      }
      if (!c.summary) M.word[i == 0 ? 0 : i + 1] = narrow<c.input>(scores[0], scores[1]);
    }
    if (!c.summary) stage.M[lane_id()] = M;
    scratch_.N.store(N);

    HalfRow inverse = scratch_.N.invert();
#pragma unroll
    for (float& value : inverse.value) value *= scratch_.rates[lane_id() % kda_chunk];
    Chunk parts[T_parts];
    inverse.narrow<c.input>(parts);
#pragma unroll
    for (int part = 0; part < T_parts; ++part) stage.T[part][lane_id()] = parts[part];
    __syncwarp();
  }

  const Params& p_;
  KdaStage<c>* ring_;
  KdaScratch<c>& scratch_;
  u32 head_ = prefill::Unit<c>(0).head;
  float A_log_ = 0;
  u32 token_ = 0;
  int length_ = 0;
  Elements<c.gates.decay, 4> decays_[8];
  Elements<c.gates.dt_bias, 1> biases_[4];
};

}  // namespace plait::delta_prefill
