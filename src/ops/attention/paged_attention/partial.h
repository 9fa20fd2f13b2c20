// A softmax over some of a row's keys, and how two of them add up. The kernels and the CPU use
// this.
#pragma once

#include "ops/attention/paged_attention/params.h"
#include "ops/attention/softmax_stats.h"

namespace plait::attention {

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

/// With some channels of the sum of 2^(logit - shift) * v.
struct Partial {
  SoftmaxStats stats{empty_shift, 0};
  Channels channels{};

  PLAIT_INLINE Channels output() const { return channels.times(stats.reciprocal()); }
};

template <int count>
PLAIT_INLINE SoftmaxStats sum_of(const SoftmaxStats (&stats)[count]) {
  SoftmaxStats total{empty_shift, 0};
  for (const SoftmaxStats& part : stats) total.shift = fmaxf(total.shift, part.shift);
  for (const SoftmaxStats& part : stats) total.sum += part.sum * total.factor_for(part);
  return total;
}

template <int count>
PLAIT_INLINE Partial sum_of(const Partial (&partials)[count]) {
  SoftmaxStats stats[count];
  for (int i = 0; i < count; ++i) stats[i] = partials[i].stats;
  Partial total{sum_of(stats)};
  for (const auto& [stats, channels] : partials)
    total.channels.add(channels, total.stats.factor_for(stats));
  return total;
}

/// x * tanh(y) / y for |y| up to 1, by the Pade approximant of order 4. It keeps the digits of x,
/// where tanh from an exponential keeps only those of x / y, the cap.
template <class Floats, class Divide>
PLAIT_INLINE Floats cap_small_logit(Floats x, Floats y, Divide divide) {
  const Floats square = y * y;
  const Floats lost = divide(square * (square * 14 + 315), (square * 15 + 420) * square + 945);
  return x - x * lost;
}

/// Where a row lies in q, out and lse.
struct Place {
  int sequence, token, head;
};

PLAIT_INLINE Place place_of(Config c, const QueryTile& tile, int head, int row) {
  const auto in_sequence = static_cast<u32>(tile.first_row + row);
  return {tile.sequence, tile.first_token + static_cast<int>(in_sequence / c.group),
          (tile.first_head + head) * c.group + static_cast<int>(in_sequence % c.group)};
}

/// Fills a part until it is written. No arithmetic gives this NaN.
inline constexpr u32 unwritten = ~0U;

/// A row of a part in the workspace.
struct PartRow {
  float* values;
  SoftmaxStats* stats;
};

PLAIT_INLINE PartRow part_row(Config c, const Params& p, int slot, int head, int row) {
  const i64 index = head * c.tile_rows() + row;
  return {reinterpret_cast<float*>(p.parts + slot * c.part_bytes()) + index * c.head_dim,
          reinterpret_cast<SoftmaxStats*>(p.stats) + (index * 2 * p.partition.blocks + slot)};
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
