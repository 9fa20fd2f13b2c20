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

  /// A sink is a key whose value is zero. Minus infinity stands for none.
  static PLAIT_INLINE Weight of_sink(float logit) {
    return {greater(logit * log2_e, no_level), logit * log2_e <= no_level ? 0.0F : 1.0F};
  }

  /// What brings sums at another's level to this one.
  PLAIT_INLINE float factor_for(const Weight& other) const {
    return power_of_2(other.level - level);
  }

  /// Zero for a row that saw nothing.
  PLAIT_INLINE float reciprocal() const { return sum == 0 ? 0 : quotient(1, sum); }

  PLAIT_INLINE float log_sum_exp() const { return (level + log_2(sum)) * (1 / log2_e); }
};

struct alignas(16) Channels {
  static constexpr int count = 4;

  float values[count];

  static PLAIT_INLINE Channels at(const float* aligned) {
    return *reinterpret_cast<const Channels*>(aligned);
  }

  PLAIT_INLINE void add(const Channels& other, float factor) {
    for (int i = 0; i < count; ++i) values[i] += other.values[i] * factor;
  }

  PLAIT_INLINE Channels times(float factor) const {
    return {values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor};
  }
};

/// With some channels of the sum of 2^(logit - level) * v.
struct Partial {
  Weight weight{no_level, 0};
  Channels channels{};

  PLAIT_INLINE Channels output() const { return channels.times(weight.reciprocal()); }
};

template <int count>
PLAIT_INLINE Weight sum_of(const Weight (&weights)[count]) {
  Weight total{no_level, 0};
  for (const Weight& weight : weights) total.level = fmaxf(total.level, weight.level);
  for (const Weight& weight : weights) total.sum += weight.sum * total.factor_for(weight);
  return total;
}

template <int count>
PLAIT_INLINE Partial sum_of(const Partial (&partials)[count]) {
  Weight weights[count];
  for (int i = 0; i < count; ++i) weights[i] = partials[i].weight;
  Partial total{sum_of(weights)};
  for (const auto& [weight, channels] : partials)
    total.channels.add(channels, total.weight.factor_for(weight));
  return total;
}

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
  const i64 index = head * c.tile_rows() + row;
  return {reinterpret_cast<float*>(p.parts + slot * c.part_bytes()) + index * c.head_dim,
          reinterpret_cast<Weight*>(p.weights) + (index * 2 * p.sharing.blocks + slot)};
}

struct Scales {
  float logit;   ///< Turns q . k, in the stored types, into a logit.
  float output;  ///< Turns a mean of stored values into one to store.
};

PLAIT_INLINE Scales scales_of(const Params& p, int sequence, int kv_head) {
  const float q = p.q_scale(sequence, kv_head);
  const float k = p.k_scale(sequence, kv_head);
  const float v = p.v_scale(sequence, kv_head);
  const float out = p.out_scale(sequence, kv_head);
  return {p.softmax_scale * q * k, quotient(v, out)};
}

}  // namespace plait::attention
