// One layer's slot, in any format: reading it whole, and writing it settled (layout.h). Compiled
// for host and device. A block owns a head, and a warp a row at a time.
#pragma once

#include "ops/pool/layout.h"
#include "ops/pool/workers.h"

namespace plait::pool {

inline constexpr int most_columns = 256;

/// What a pool's layers share.
struct Format {
  Layout layout;
  Strides strides;
  i64 slots, pad_slot_id;
  int groups, philox_rounds;
  const char* seed;

  /// Without indices, request i has slot i.
  PLAIT_INLINE i64 slot(const Indices& indices, int request, int column = 0) const {
    if (indices.view.data == nullptr) return request;
    return live_slot(indices(request, column), slots, pad_slot_id);
  }
};

/// A head's log, with each key decayed to the log's end.
struct Scratch {
  static constexpr int gpu_bytes = 4 * (most_columns * (most_entries + 2) +
                                        Upkeep::most_warps * (most_entries + 2 * most_columns));

  float keys[most_entries][most_columns];
  float decays[most_columns];    ///< Of the state, times its column scales.
  float inverses[most_columns];  ///< Of the column scales that are being written.
  float values[Workers::most_warps][most_entries];
  float rows[Workers::most_warps][most_columns];
  float roots[Workers::most_warps][most_columns];
};

static_assert(sizeof(Scratch) <= Scratch::gpu_bytes);

PLAIT_INLINE float sum_of_parts(const char* first, int parts, int apart) {
  const auto part = [&](int i) {
    return float_of(u32{*reinterpret_cast<const u16*>(first + i64{i} * apart)} << 16);
  };
  return parts == 1 ? part(0) : part(0) + part(1);
}

class Head {
 public:
  /// `index` counts through all the groups.
  PLAIT_INLINE Head(const Format& format, const Memory& layer, i64 slot, int index)
      : format_(format),
        s_(format.layout),
        memory_(slot_of(layer, format.strides, slot)),
        group_(index / s_.heads_per_group),
        head_(index % s_.heads_per_group) {
    memory_.state += index * format.strides.state[1];
    memory_.scales += index * format.strides.scales[1];
    if (s_.length > 0) memory_.log += i64{group_} * s_.group_bytes();
  }

  PLAIT_INLINE char* log(int offset) const { return memory_.log + offset; }

  PLAIT_INLINE char* window(int channel, int column) const {
    return memory_.window + channel * format_.strides.window[1] +
           column * format_.strides.window[2];
  }

  PLAIT_INLINE Cursor cursor() const {
    return s_.length == 0 ? Cursor{} : Cursor::of(s_, cursors()[0], cursors()[1]);
  }

  /// Once every thread has read the old one.
  PLAIT_INLINE void set_cursor(const Cursor& cursor) const {
    for_thread(s_.length == 0 ? 0 : s_.head_tiles(), [&](int tile) {
      cursors()[2L * tile] = cursor.word();
      cursors()[2L * tile + 1] = cursor.path;
    });
  }

  PLAIT_INLINE void read_log(const Cursor& cursor, Scratch& to) const {
    for_thread(s_.dstate, [&](int n) {
      float later = 1;
      for (int e = cursor.count - 1; e >= 0; --e) {
        const char* entry = log(cursor.entry_at(s_, e));
        const char* gate = entry + s_.gate_at(head_);
        const float key = sum_of_parts(entry + 2L * n, s_.key_parts(), s_.key_at(1));
        to.keys[e][n] = key * later * (s_.delta_rule ? 1 : reinterpret_cast<const float*>(gate)[1]);
        const DType dtype = s_.log_decay_dtype();
        later *= s_.per_channel ? power_of_2(read_element(dtype, gate + i64{n} * size_of(dtype)))
                                : *reinterpret_cast<const float*>(gate);
      }
      to.decays[n] = later * (s_.planes ? scale(s_.head_dim + n) : 1);
    });
    Workers::sync_block();
  }

  PLAIT_INLINE float value(const Cursor& cursor, int entry, int row) const {
    return sum_of_parts(
        log(cursor.entry_at(s_, entry) + s_.value_at(0) + 2 * s_.row_of(head_, row)),
        s_.value_parts(), 2 * s_.group_rows());
  }

  /// The row as it is stored, of byte planes the high one. Returns its scale.
  PLAIT_INLINE float read_stored(int row, float* to) const {
    read_row(s_.state, state_row(row), format_.strides.state[3], s_.dstate, to);
    return s_.scaled() ? scale(row) : 1;
  }

  /// Writes its state and live entries as `to`'s state. That may be itself.
  PLAIT_INLINE void fold_into(const Head& to, const Cursor& cursor, Scratch& scratch) const {
    read_log(cursor, scratch);
    if (to.s_.planes) {
      float* roots = scratch.roots[Workers::warp()];
      for_lane(s_.dstate, [&](int n) { roots[n] = 0; });
      for_rows(cursor, scratch, [&](int /*row*/, const float* values) {
        for_lane(s_.dstate, [&](int n) { roots[n] += sqrtf(fabsf(values[n])); });
      });
      to.write_column_scales(scratch);
    }
    for_rows(cursor, scratch, [&](int row, float* values) { to.write(row, values, scratch); });
  }

  /// Writes the past inputs of its rows, and the first head's of B and C, as `to`'s `conv_states`.
  PLAIT_INLINE void move_window_into(const Head& to, const Cursor& cursor) const {
    const int vectors = head_ == 0 ? s_.dstate : 0;
    for_thread(s_.head_dim + 2 * vectors, [&](int i) {
      const Part part =
          i < s_.head_dim ? Part::x : static_cast<Part>((i - s_.head_dim) / s_.dstate);
      const int n = part == Part::x ? i : (i - s_.head_dim) % s_.dstate;
      const int channel = first_channel(s_, format_.groups, group_, part) +
                          (part == Part::x ? head_ * s_.head_dim : 0) + n;
      const int in_ring =
          static_cast<int>(part) * s_.columns() + (part == Part::x ? s_.row_of(head_, n) : n);
      for (int column = 0; column < to.s_.history; ++column) {
        const int own = column + s_.history - to.s_.history;
        float input = 0;
        if (own >= 0) {
          input = cursor.in_ring
                      ? read_element(s_.input,
                                     log(cursor.column_at(s_, own) + in_ring * size_of(s_.input)))
                      : read_element(s_.window, window(channel, own));
        }
        write_element(to.s_.window, to.window(channel, column), input);
      }
    });
  }

  /// The state goes to `state`, and the past inputs to `window`. Either may be this head, of which
  /// nothing is then written that is settled already.
  PLAIT_INLINE void settle_into(const Head& state, const Head& window, Scratch& scratch) const {
    const Cursor found = cursor();
    if (found.count > 0 || state.memory_.state != memory_.state) fold_into(state, found, scratch);
    if (found.in_ring || window.memory_.window != memory_.window) move_window_into(window, found);
    Workers::sync_block();
    window.set_cursor({});
  }

 private:
  PLAIT_INLINE u32* cursors() const {
    return reinterpret_cast<u32*>(log(8 * head_ * s_.head_tiles()));
  }
  PLAIT_INLINE char* state_row(int row) const {
    return memory_.state + row * format_.strides.state[2];
  }
  PLAIT_INLINE char* scale_at(int index) const {
    return memory_.scales + i64{index} * size_of(s_.scale_dtype());
  }
  PLAIT_INLINE float scale(int index) const {
    return read_element(s_.scale_dtype(), scale_at(index));
  }

  // Calls `visit(row, values)` with each of this warp's rows, in full and with the log folded in.
  template <class Visit>
  PLAIT_INLINE void for_rows(const Cursor& cursor, Scratch& scratch, Visit visit) const {
    float* values = scratch.rows[Workers::warp()];
    float* logged = scratch.values[Workers::warp()];
    const int count = s_.dstate;
    for (int row = Workers::warp(); row < s_.head_dim; row += Workers::warps()) {
      for_lane(cursor.count, [&](int e) { logged[e] = value(cursor, e, row); });
      const float row_scale = read_stored(row, values);
      const auto* low = reinterpret_cast<const u8*>(state_row(s_.head_dim + row));
      for_lane(s_.planes ? count : 0,
               [&](int n) { values[n] += static_cast<float>(low[n] - 128) / 256; });
      for_lane(count, [&](int n) { values[n] = values[n] * row_scale * scratch.decays[n]; });
      Workers::sync_warp();
      for (int e = 0; e < cursor.count; ++e) {
        const float value = logged[e];
        const float* key = scratch.keys[e];
        for_lane(count, [&](int n) { values[n] += value * key[n]; });
      }
      visit(row, values);
      Workers::sync_warp();
    }
  }

  // A column's size is told from the mean of its square roots, which for normal values is 0.822 of
  // their deviation's root. Its mean square would follow one large row, down to that row's zeros.
  PLAIT_INLINE void write_column_scales(Scratch& scratch) const {
    Workers::sync_block();
    for_thread(s_.dstate, [&](int n) {
      float sum = 0;
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): every warp has set its own.
      for (int warp = 0; warp < Workers::warps(); ++warp) sum += scratch.roots[warp][n];
      const float root = sum / (0.822F * static_cast<float>(s_.head_dim));
      const RowScale found = column_scale(root * root * root * root);
      write_element(DType::bfloat16, scale_at(s_.head_dim + n), found.scale);
      scratch.inverses[n] = found.inverse;
    });
    Workers::sync_block();
  }

  // It uses `values` up.
  PLAIT_INLINE void write(int row, float* values, const Scratch& scratch) const {
    const int count = s_.dstate;
    if (s_.scaled()) {
      for_lane(s_.planes ? count : 0, [&](int n) { values[n] *= scratch.inverses[n]; });
      u32 largest = 0;  // As bits, a NaN is above every number.
      for_lane(count, [&](int n) { largest = greater(largest, bits_of(values[n]) & 0x7fffffffU); });
      const float most = float_of(Workers::warp_max(largest));
      const RowScale found = s_.planes ? planes_scale(most) : RowScale::of(s_.state, most);
      for_lane(1, [&](int) { write_element(s_.scale_dtype(), scale_at(row), found.scale); });
      for_lane(count,
               [&](int n) { values[n] = found.inverse == 0 ? 0 : values[n] * found.inverse; });
    }
    if (s_.planes) {
      auto* high = reinterpret_cast<u8*>(state_row(row));
      auto* low = reinterpret_cast<u8*>(state_row(s_.head_dim + row));
      return for_lane(count, [&](int n) {
        const u32 both = narrow_int16(values[n] + 128);
        high[n] = static_cast<u8>(both >> 8);
        low[n] = static_cast<u8>(both);
      });
    }
    if (format_.philox_rounds > 0) {
      for_lane(round_up(count, 8) - count, [&](int n) { values[count + n] = 0; });
      Workers::sync_warp();
      const auto first =
          static_cast<u32>(((group_ * s_.heads_per_group + head_) * s_.head_dim + row) * count);
      for_lane(ceil_div(count, 8), [&](int i) {
        round_eight_at_random(s_.state, values + 8L * i, first + 8 * i,
                              *reinterpret_cast<const u64*>(format_.seed), format_.philox_rounds);
      });
      Workers::sync_warp();
    }
    write_row(s_.state, values, count, state_row(row), format_.strides.state[3]);
  }

  const Format& format_;
  const Layout& s_;
  Memory memory_;
  int group_, head_;
};

}  // namespace plait::pool
