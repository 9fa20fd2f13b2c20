// What a step's rows are multiplied by (logged.cuh): each probe in the state's own type, and its
// weights for the log's values and for this step's.
#pragma once

#include "device/parts.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

/// The probes as they meet the log and the state.
template <auto c>
PLAIT_INLINE const auto& probes_at_log(const Shared<c>& s) {
  if constexpr (c.per_channel) {
    return s.probing.decayed;
  } else {
    return s.probing.vectors;
  }
}

/// The dot products of 16 rows of `left` with 16 of `right`. Rows past the last wrap round.
struct Scores {
  float value[2][2][2] = {};  ///< [half of right's rows, half of left's, pair of right's]

  template <int parts, int left_rows, int right_rows, int width>
  PLAIT_INLINE Scores(const u16 (&left)[parts][left_rows][width], int first_left,
                      const u16 (&right)[parts][right_rows][width], int first_right) {
    const u32 lane = lane_id();
    const u32 left_row = (first_left + lane % 16) % left_rows;
    const u32 right_row = (first_right + lane % 8 + lane / 16 * 8) % right_rows;
#pragma unroll
    for (int n = 0; n < width - 8; n += 16) {
      Parts<bf16, parts> a[4];
      Parts<bf16, parts> b[4];
      ldmatrix<false>(a, [&](int part) {
        return shared_address(&left[part][left_row][lane / 16 * 8]) + 2 * n;
      });
      ldmatrix<false>(b, [&](int part) {
        return shared_address(&right[part][right_row][lane / 8 % 2 * 8]) + 2 * n;
      });
      multiply_add(value[0][0], value[0][1], a, b[0], b[1]);
      multiply_add(value[1][0], value[1][1], a, b[2], b[3]);
    }
  }
};

/// 16 probes from `first` on meet the logged keys.
template <auto c>
PLAIT_INLINE void weigh_log(Shared<c>& s, int first) {
  const Scores scores(probes_at_log(s), first, s.keys, 0);
  const int quad_lane = lane_id() % 4;
#pragma unroll
  for (int half = 0; half < lesser(ceil_div(c.probes(), 8), 2); ++half) {
    const int j = first + 8 * half + lane_id() / 4;
    if (j >= c.probes()) continue;
#pragma unroll 4
    for (int head = 0; head < c.block_heads; ++head) {
      const float path = s.gates[head].path[j % c.tokens];
      Parts<bf16, 2> weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto later = Floats<2>::read(&s.gates[head].later[8 * i + 2 * quad_lane]);
        weights[i] = Parts<bf16, 2>::of(scores.value[i][half][0] * later[0] * path,
                                        scores.value[i][half][1] * later[1] * path);
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const Elements<bf16, 4> both{{weights[0].part[part], weights[1].part[part]}};
        both.write(s.probing.log_weights[head][2 * j + part][quad_lane]);
      }
    }
  }
}

/// 16 of this step's vectors meet 16 others, which gives their norms too.
template <auto c>
PLAIT_INLINE void weigh_fresh(const Block<c>& b, int first_probe, int first_vector) {
  constexpr int halves = lesser(ceil_div(2 * c.tokens, 8), 2);
  auto& s = b.shared.probing;
  const Scores scores(s.vectors, first_probe, s.vectors, first_vector);
#pragma unroll
  for (int i = 0; i < halves * halves * 2; ++i) {
    const int j = first_probe + i / 2 % halves * 8 + lane_id() / 4;
    const int vector = first_vector + i / 2 / halves * 8 + lane_id() % 4 * 2 + i % 2;
    const float score = scores.value[i / 2 / halves][i / 2 % halves][i % 2];
    if (j >= c.probes() || vector >= 2 * c.tokens) continue;
    if (c.delta_rule && j == vector)
      s.units[j] = unit_scale(c, score) * (j < c.tokens ? b.p.weights.scale : 1);
    if (c.per_channel || vector < c.tokens) continue;
    const int from = vector - c.tokens;
#pragma unroll 4
    for (int head = 0; head < c.block_heads; ++head)
      s.fresh_weights[head][j][from] = score * b.shared.gates[head].between[j % c.tokens][from];
  }
}

/// Writes probe `j` as two parts, in the type that the state's products take. For integers and
/// fp16, its largest element is first scaled to fill them.
template <auto c>
PLAIT_INLINE void split_probe(Shared<c>& s, int set, int j) {
  constexpr int step_columns = 64 / size_of(c.state);
  constexpr float largest = c.scaled() ? 127 * 256 : 16384;
  float probe[ceil_div(c.columns() / 4, warp_size)][4];
  const auto for_channels = [&](auto visit) {
    for_turns<c.columns() / 4, warp_size>(lane_id(),
                                          [&](int turn, u32 i) { visit(probe[turn], 4 * i); });
  };
  u32 most = 0;  // As bits, a NaN is above every number.
  for_channels([&](float(&values)[4], u32 n) {
    read_parts<c.staged_parts()>(values, [&](int part) { return &probes_at_log(s)[part][j][n]; });
    if constexpr (c.by_column()) {
      const auto factors = Floats<4>::read(&s.column_factors[set][n]);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] *= factors[i];
    }
#pragma unroll
    for (const float value : values) most = greater(most, bits_of(value) & 0x7fffffffU);
  });

  float unit = 1;
  float inverse = 1;
  if constexpr (c.scaled() || c.state == DType::float16) {
    unit = float_of(__reduce_max_sync(whole_warp, most)) * (1 / largest);
    inverse = unit > 1e-35F ? quotient(1, unit) : 0;
  }
  for_channels([&](float(&values)[4], u32 n) {
    const auto place = [&](int part) {
      return &s.probing.parts[set][n / step_columns][2 * j + part]
                             [n % step_columns * c.probe_element_bytes()];
    };
    if constexpr (c.scaled()) {
      // Floats near 1.5 * 2^23 end in their integer. The further 128 rounds its high byte.
      u32 integers[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) integers[i] = bits_of(fmaf(values[i], inverse, 0x1.8p23F + 128));
      u32 low = 0;
      split_bytes(integers, *reinterpret_cast<u32*>(place(0)), low);
      *reinterpret_cast<u32*>(place(1)) = low ^ 0x80808080U;
    } else {
#pragma unroll
      for (float& value : values) value *= inverse;
      for_parts<c.product_dtype(), 2>(
          values, [&](int part, const auto& rounded) { rounded.write(place(part)); });
    }
  });
  const int head = c.planes ? set : lane_id();
  if (lane_id() < (c.planes ? 1 : c.block_heads)) {
    s.probing.state_weights[head][j] =
        unit * s.gates[head].total * s.gates[head].path[j % c.tokens];
  }
}

/// A warp takes each product of 16 by 16 vectors, and each probe. Those with a product, which is
/// slower, take probes only if there are many.
template <auto c>
PLAIT_INLINE void prepare_probes(const Block<c>& b) {
  constexpr int probe_tiles = ceil_div(c.probes(), 16);
  constexpr int products = probe_tiles * (1 + ceil_div(2 * c.tokens, 16));
  constexpr int splits = c.probe_sets() * c.probes();
  constexpr bool apart = products < c.warps && splits <= 2 * (c.warps - products);
  constexpr int splitters = apart ? c.warps - products : c.warps;
  const int warp = uniform_warp_id();
#pragma unroll 1
  for (int product = warp; product < products; product += c.warps) {
    const int first = product % probe_tiles * 16;
    if (product < probe_tiles) {
      weigh_log(b.shared, first);
    } else {
      weigh_fresh(b, first, (product / probe_tiles - 1) * 16);
    }
  }
  if (c.warps - 1 - warp >= splitters) return;
#pragma unroll 2
  for (u32 i = c.warps - 1 - warp; i < splits; i += splitters) {
    if (c.tokens <= 4 || b.has_token(i % c.tokens))
      split_probe(b.shared, i / c.probes(), i % c.probes());
  }
}

}  // namespace plait::pool::step
