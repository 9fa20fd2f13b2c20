// A softmax over some of a row's keys, and how two of them add up. The kernels and the CPU use
// this.
#pragma once

#include "core/activations.h"
#include "ops/attention/paged_attention/params.h"

namespace plait::attention {

/// The level of a row that has seen no key. It is finite, so that differences of levels are too.
inline constexpr float no_level = -1e30F;

/// Logits are kept in base 2. `sum` is that of 2^(logit - level).
struct alignas(8) Weight {
  float level, sum;
};

/// With eight channels of the sum of 2^(logit - level) * v.
struct Partial {
  static constexpr int channels = 8;

  Weight weight{no_level, 0};
  float values[channels] = {};

  /// A sink is a key whose value is zero. Minus infinity stands for none.
  static PLAIT_INLINE Partial of_sink(float logit) {
    return {{greater(logit * log2_e, no_level), logit * log2_e <= no_level ? 0.0F : 1.0F}, {}};
  }

  PLAIT_INLINE void add(const Partial& other) {
    const float level = greater(weight.level, other.weight.level);
    const float mine = power_of_2(weight.level - level);
    const float theirs = power_of_2(other.weight.level - level);
    weight = {level, weight.sum * mine + other.weight.sum * theirs};
    for (int i = 0; i < channels; ++i) values[i] = values[i] * mine + other.values[i] * theirs;
  }

  PLAIT_INLINE void multiply(float factor) {
    for (float& value : values) value *= factor;
  }

  /// Turns the values into the output. A row that saw nothing gives zeros.
  PLAIT_INLINE void normalise() { multiply(weight.sum == 0 ? 0 : quotient(1, weight.sum)); }

  PLAIT_INLINE float log_sum_exp() const { return (weight.level + log2f(weight.sum)) / log2_e; }
};

/// Where a row lies in q, out and lse.
struct Place {
  int sequence, token, head;
};

PLAIT_INLINE Place place_of(const Config& c, const Tile& tile, int head, int row) {
  const auto in_sequence = static_cast<u32>(tile.first_row + row);
  return {tile.sequence, tile.first_token + static_cast<int>(in_sequence / c.group),
          (tile.first_head + head) * c.group + static_cast<int>(in_sequence % c.group)};
}

/// A row of a part in the workspace.
struct PartRow {
  float* values;
  Weight* weight;
};

PLAIT_INLINE PartRow part_row(const Config& c, const Params& p, int slot, int head, int row) {
  auto* values = reinterpret_cast<float*>(p.parts + slot * c.part_bytes());
  const i64 index = head * c.tile_rows() + row;
  return {values + index * c.head_dim,
          reinterpret_cast<Weight*>(values + i64{c.block_rows()} * c.head_dim) + index};
}

/// What multiplies q . k, in the stored types, to give a logit.
PLAIT_INLINE float logit_scale(const Params& p, int sequence, int kv_head) {
  return p.softmax_scale * p.q_scale(sequence, kv_head) * p.k_scale(sequence, kv_head);
}

PLAIT_INLINE float output_scale(const Params& p, int sequence, int kv_head) {
  return p.v_scale(sequence, kv_head) / p.out_scale(sequence, kv_head);
}

}  // namespace plait::attention
