// How a pool keeps one layer's slot. Compiled for host and device. The names are Mamba's: a head's
// state has `head_dim` rows of `dstate`. For the delta rule B is k, C is q, x is v, and a group is
// a key head.
//
// A slot's state is the one in `states`, followed by the entries of its log:
//
//   S = S * decay[e] + value[e] * key[e]^T       for each entry e in turn
//
// A key is B, or k before its norm. A value is x, which its gate dt multiplies, or the delta rule's
// corrected v over the norm of k. Both are sums of bf16 parts, which tensor cores take as they lie.
// A step appends its tokens, and if they do not fit it folds the older entries into the state.
//
// Each group has its own part of the log: cursors, then a ring of the convolution's inputs, then a
// ring of entries. Both rings have room for a step past what is live, and every 16 rows have a copy
// of the cursor. So no block of a step writes what another one reads.
//
// Byte planes keep a state as round(256 * S / (row scale * column scale)) + 128 in 16 bits: a
// head's high bytes, then its low bytes. The high byte alone is that quotient, rounded.
#pragma once

#include "core/activations.h"
#include "core/quantized.h"
#include "core/rounding.h"
#include "core/view.h"

namespace plait::pool {

inline constexpr int most_tokens = 16;
inline constexpr int most_entries = 16;
inline constexpr int tile_rows = 16;

struct Layout {
  bool delta_rule;
  bool per_channel;  ///< KDA's decays.
  DType input, state, window;
  bool planes;  ///< The state is int8, with twice the rows.
  int heads_per_group, head_dim, dstate;
  int history;  ///< The convolution's past inputs.
  int length;   ///< The entries that a log holds; 0 without one.
  int max_tokens;

  PLAIT_FIELDS(delta_rule, per_channel, input, state, window, planes, heads_per_group, head_dim,
               dstate, history, length, max_tokens)

  constexpr bool scaled() const { return is_scaled(state); }
  constexpr DType scale_dtype() const { return planes ? DType::bfloat16 : DType::float32; }
  /// A step sees the state to 8 bits, so what it works out is kept to no more.
  constexpr bool coarse() const { return state == DType::int8 || state == DType::bfloat16; }
  constexpr int key_parts() const { return input == DType::bfloat16 ? 1 : 2; }
  constexpr int value_parts() const { return !delta_rule ? key_parts() : 2 - (coarse() ? 1 : 0); }
  /// KDA logs the base-2 logarithms of its decays.
  constexpr DType log_decay_dtype() const { return coarse() ? DType::float16 : DType::float32; }

  constexpr int head_tiles() const { return ceil_div(head_dim, tile_rows); }
  constexpr int group_tiles() const { return heads_per_group * head_tiles(); }
  /// Each head's are padded to whole tiles.
  constexpr int group_rows() const { return group_tiles() * tile_rows; }
  constexpr int row_of(int head, int channel) const {
    return head * head_tiles() * tile_rows + channel;
  }
  /// Padded so that a row of the state is whole lines of 128 bytes.
  constexpr int columns() const { return round_up(dstate, 128 / greater(size_of(state), 1)); }

  // The bytes of a group's part of the log.
  constexpr int ring_columns() const { return history + max_tokens; }
  constexpr int ring_entries() const { return length + max_tokens; }
  constexpr int cursor_bytes() const { return round_up(8 * group_tiles(), 32); }
  /// B, C, then the rows.
  constexpr int column_bytes() const { return (2 * columns() + group_rows()) * size_of(input); }
  constexpr int column_at(int column) const { return cursor_bytes() + column * column_bytes(); }
  constexpr int key_at(int part) const { return 2 * part * columns(); }
  constexpr int value_at(int part) const { return key_at(key_parts()) + 2 * part * group_rows(); }
  /// A decay; Mamba's is followed by dt.
  constexpr int gate_bytes() const {
    if (per_channel) return columns() * size_of(log_decay_dtype());
    return delta_rule ? 4 : 8;
  }
  constexpr int gate_at(int head) const { return value_at(value_parts()) + head * gate_bytes(); }
  constexpr int entry_bytes() const { return round_up(gate_at(heads_per_group), 32); }
  constexpr int entry_at(int place) const {
    return column_at(ring_columns()) + place * entry_bytes();
  }
  constexpr int group_bytes() const { return round_up(entry_at(ring_entries()), 128); }
};

/// For `place` below twice the `size`.
constexpr int wrapped(int place, int size) { return place < size ? place : place - size; }

/// Zero is a settled slot. Any bits give places inside the rings.
struct Cursor {
  int count, first;  ///< Of the live entries.
  int drafts;        ///< The last step's tokens, while they may still be accepted.
  int oldest;        ///< The ring's column with the oldest past input.
  bool in_ring;      ///< If not, the past inputs are in `conv_states`.
  /// A bit for each of those drafts that is live. Those lie first in both rings, then the others.
  u32 path;

  static PLAIT_INLINE Cursor of(Layout s, u32 word, u32 path) {
    const auto field = [&](int i, int most) {
      return lesser(static_cast<int>(word >> 5 * i & 31), most);
    };
    return {field(0, s.length),     field(1, s.ring_entries() - 1),
            field(2, s.max_tokens), field(3, s.ring_columns() - 1),
            (word >> 20 & 1) != 0,  path};
  }

  PLAIT_INLINE u32 word() const {
    return count | first << 5 | drafts << 10 | oldest << 15 | (in_ring ? 1 << 20 : 0);
  }

  /// Both count from the oldest that is live.
  PLAIT_INLINE int entry_at(Layout s, int entry) const {
    return s.entry_at(wrapped(first + entry, s.ring_entries()));
  }
  PLAIT_INLINE int column_at(Layout s, int column) const {
    return s.column_at(wrapped(oldest + column, s.ring_columns()));
  }

  PLAIT_INLINE bool folds_for(Layout s, int tokens) const { return count + tokens > s.length; }

  PLAIT_INLINE Cursor after(Layout s, int tokens, u32 live) const {
    const int folded = folds_for(s, tokens) ? count : 0;
    return {count - folded + count_ones(live),
            wrapped(first + folded, s.ring_entries()),
            tokens,
            wrapped(oldest + count_ones(live), s.ring_columns()),
            true,
            live};
  }
};

/// Where draft `token` lies among a step's, if those in `path` come first.
PLAIT_INLINE int rank_of(int token, u32 path) {
  const int before = count_ones(path & ((1U << token) - 1));
  return (path >> token & 1) != 0 ? before : count_ones(path) + token - before;
}

/// One layer's memory. A pool's layers differ in nothing else.
struct Memory {
  char *state, *window, *log, *scales;
};

struct Strides {
  i64 state[4];   ///< [slot, head, row, column]
  i64 window[3];  ///< [slot, channel, column]
  i64 scales[2];  ///< [slot, head]: the rows' scales, then for byte planes the columns'.
  i64 log;
};

/// A layer's slot.
PLAIT_INLINE Memory slot_of(const Memory& layer, const Strides& strides, i64 slot) {
  return {layer.state + slot * strides.state[0], layer.window + slot * strides.window[0],
          layer.log + slot * strides.log, layer.scales + slot * strides.scales[0]};
}

/// Where a group's B, C or rows start among the convolution's channels.
enum class Part { B, C, x };

PLAIT_INLINE int first_channel(Layout s, int groups, int group, Part part) {
  const int vectors = groups * s.dstate;
  const int rows = s.heads_per_group * s.head_dim;
  if (part == Part::x) return (s.delta_rule ? 2 * vectors : 0) + group * rows;
  const bool second = (part == Part::B) == s.delta_rule;  // [q, k, v] or [x, B, C]
  return (s.delta_rule ? 0 : groups * rows) + (second ? vectors : 0) + group * s.dstate;
}

/// The scale of a row of byte planes, as `RowScale::of`, but rounded up to bf16.
PLAIT_INLINE RowScale planes_scale(float largest) {
  const float scale = float_of((bits_of(largest * (1.0F / 127)) + 0xffffU) & 0xffff0000U);
  const float inverse = quotient(256, scale);
  const bool finite = largest < infinity();
  const bool usable = finite && largest >= 1e-30F;
  const float otherwise = finite ? 0 : infinity();
  return {usable ? scale : otherwise, usable ? inverse : 0};
}

/// The scale of a column, from its mean square, as bf16 holds it. One that is 0 holds only zeros.
PLAIT_INLINE RowScale column_scale(float mean_square) {
  const float scale = float_of(bits_of(mean_square * inverse_root(mean_square)) & 0xffff0000U);
  const float inverse = quotient(1, scale);
  return {mean_square < 1e-36F ? 0 : scale, mean_square < 1e-36F ? 0 : inverse};
}

}  // namespace plait::pool
