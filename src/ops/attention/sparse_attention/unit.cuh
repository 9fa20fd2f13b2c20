// Which rows and keys fall to a block, and writing rows that are finished. Both kernels use this.
#pragma once

#include "device/memory.cuh"
#include "ops/attention/find_tile.cuh"
#include "ops/attention/sparse_attention/params.h"

namespace plait::sparse {

using attention::SoftmaxStats;

/// A tile for one KV head, and a share of its keys.
struct Unit {
  attention::TokenTile tile;
  int kv_head;
  int part;
  Divisor parts;
  int slot;  ///< Of this part, in the workspace.

  /// How many of `runs` fall to the parts before part `part + ahead`.
  PLAIT_INLINE u32 share_before(u32 runs, int ahead) const {
    return parts.quotient(static_cast<int>(runs) * (part + ahead));
  }

  /// Of a row of q, gate or out.
  template <Config c>
  PLAIT_INLINE char* row_in(const View<4>& view, u32 row) const {
    return view.at(tile.sequence.index, tile.token(static_cast<int>(row / c.group)),
                   kv_head * c.group + static_cast<int>(row % c.group));
  }
};

/// `index` counts the whole units and then the parts, or with `parts_only` just those. The batch's
/// last tiles come first: in a prompt they have the most keys.
template <Config c>
PLAIT_INLINE Unit find_unit(const Params& p, int index, bool parts_only) {
  Unit unit{};
  unit.tile = find_tile(p.batch, c.ragged, p.tiling, [&](int tiles) {
    const Split split = c.ragged && tiles < p.tiling.tiles
                            ? Split::of(tiles * p.cache.heads, p.blocks, p.most_parts)
                            : p.split;
    unit.slot = parts_only ? index : index - split.whole;
    unit.parts = unit.slot < 0 ? Divisor::of(1) : split.parts;
    const int beyond = greater(unit.slot, 0);
    const int number = unit.slot < 0 ? index : split.whole + unit.parts.quotient(beyond);
    unit.part = unit.parts.remainder(beyond);
    unit.kv_head = p.kv_heads.remainder(number);
    return tiles - 1 - p.kv_heads.quotient(number);
  });
  return unit;
}

/// Where a row of a part lies among the workspace's.
template <Config c>
PLAIT_INLINE i64 part_row(const Params& p, int slot, int row) {
  return slot * p.tiling.tokens.value * c.group + row;
}

/// Eight channels of a row's gate.
template <Config c>
PLAIT_INLINE Chunk load_gate(const Params& p, const Unit& unit, int row, i64 channel) {
  if constexpr (c.gate == DType::none) {
    return {};
  } else {
    return load_elements<c.gate, 8>(unit.row_in<c>(p.gate, row) + 2 * channel, p.aligned);
  }
}

/// A softmax over some of a row's keys, with eight channels of the sum of weighted values.
struct Partial {
  struct alignas(16) Channels {
    float values[8];
  };

  SoftmaxStats stats{attention::empty_shift, 0};
  Channels channels{};
};

template <int count>
PLAIT_INLINE Partial sum_of(const Partial (&partials)[count]) {
  Partial total;
  for (const Partial& each : partials)
    total.stats.shift = fmaxf(total.stats.shift, each.stats.shift);
  for (const auto& [stats, channels] : partials) {
    const float factor = total.stats.factor_for(stats);
    total.stats.sum += stats.sum * factor;
    for (int i = 0; i < 8; ++i) total.channels.values[i] += channels.values[i] * factor;
  }
  return total;
}

template <Config c>
PLAIT_INLINE Chunk gated_output(Partial all, float scale, const Chunk& gate) {
  const float factor = all.stats.reciprocal() * scale;
  float(&values)[8] = all.channels.values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] *= factor;
    if constexpr (c.gate != DType::none)
      values[i] *= sigmoid(widen<c.gate>(gate.word[i / 2], i % 2));
  }
  return all.stats.sum == 0 ? Chunk{} : narrow<c.output>(values);
}

}  // namespace plait::sparse
