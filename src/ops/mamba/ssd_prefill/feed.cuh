// The warps that feed the ring: two copiers, which also carry the outputs away, and a gater for
// each unit.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/reduce.cuh"
#include "ops/mamba/ssd_prefill/ring.cuh"

namespace plait::ssd {

/// A short chunk never goes by tensor map, whose box would take in a neighbour's rows: a NaN there
/// would survive any mask, and the store would overwrite them.
template <Config c>
class Copier {
 public:
  PLAIT_INLINE Copier(const Params& p, RingMemory<c>& memory) : p_(p), cursor_(memory) {}

  PLAIT_INLINE void run(const Segment& segment) {
    for_chunks<c>(p_, segment, [&](int token, int length) {
      const bool in_bulk = c.bulk && length == tile;
      if (cursor_.lap() > 0) start_store();
      if constexpr (c.bulk) {
        if (in_bulk && leader()) cursor_->filled.arrive_expecting(loaded_panels * Panel::bytes);
      }
      load_group(token, length, in_bulk);
      if (!c.summary) {
        finish_store();
        if (leader()) {
          cursor_->token = token;
          cursor_->length = length;
        }
      }
      load_units(token, length, in_bulk);
      if (!in_bulk && panels_.asynchronous) {
        cursor_->filled.arrive_after_copies();
      } else if (!in_bulk || !leader()) {
        cursor_->filled.arrive();
      }
      cursor_.next();
    });

    sync_threads<1, copy_threads>();
    for (int left = c.stages; left > 0; --left, cursor_.next()) {
      if (cursor_.lap() > 0) start_store();
    }
    finish_store();
  }

 private:
  static constexpr int loaded_panels = c.stage_panels() - (c.summary ? 0 : c.units);

  static PLAIT_INLINE bool leader() { return thread_id() == 0; }

  PLAIT_INLINE void load(Panel to, const TensorMap& map, const View<3>& view, int token, int length,
                         int head, int column, int columns, bool in_bulk) {
    if (!in_bulk)
      return panels_.load(to, {view.at(token, head, column), view.stride[0], length, columns});
    if constexpr (c.bulk) {
      if (leader()) box_load(to.address, map, token, head, column, cursor_->filled);
    }
  }

  PLAIT_INLINE void load_group(int token, int length, bool in_bulk) {
    const int group = Unit<c>(0).group();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      const int n = i * tile;
      load(cursor_.B(i), p_.B_map, p_.B, token, length, group, n, c.dstate - n, in_bulk);
      if (!c.summary)
        load(cursor_.C(i), p_.C_map, p_.C, token, length, group, n, c.dstate - n, in_bulk);
    }
  }

  PLAIT_INLINE void load_units(int token, int length, bool in_bulk) {
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const auto [index, head, channel, channels] = Unit<c>(i);
      load(cursor_.x(i), p_.x_map, p_.x, token, length, head, channel, channels, in_bulk);
      if (c.gated())
        load(cursor_.z(i), p_.z_map, p_.z, token, length, head, channel, channels, in_bulk);
    }
  }

  // Waits for the chunk that had this stage a lap ago, and sends its output off.
  PLAIT_INLINE void start_store() {
    cursor_->done.wait(cursor_.lap() - 1);
    if (c.summary) return;
    const int token = cursor_->token;
    const int length = cursor_->length;
    // For the scanners' writes. It is slow, so it is here, off their path.
    if constexpr (c.bulk) fence_for_copy_engine();
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const auto [index, head, channel, channels] = Unit<c>(i);
      if (!c.bulk || length < tile) {
        panels_.store({p_.out.at(token, head, channel), p_.out.stride[0], length, channels},
                      cursor_.x(i));
      } else if constexpr (c.bulk) {
        if (leader()) box_store(p_.out_map, token, head, channel, cursor_.x(i).address);
      }
    }
  }

  PLAIT_INLINE void finish_store() {
    if constexpr (c.bulk) {
      if (leader()) drain_bulk_stores();
    }
    sync_threads<1, copy_threads>();
  }

  const Params& p_;
  Cursor<c> cursor_;
  PanelCopier<c.alignment, copy_threads> panels_{threadIdx.x};
};

/// A lane has two tokens of each chunk.
template <Config c>
PLAIT_INLINE void run_gater(const Params& p, RingMemory<c>& memory, const Segment& segment,
                            int unit) {
  // Beyond this a state is gone anyway, and a larger step would swallow the later ones' digits.
  constexpr float steepest = -48;
  const int head = Unit<c>(unit).head;
  const int end = segment.sequence.first + segment.end;
  Cursor<c> cursor(memory);

  Pending<c.dt> raw[2];
  const auto fetch = [&](int token) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw[i].address = p.dt.at(lesser(token + 2 * lane_id() + i, end - 1), head);
      raw[i].fetch();
    }
  };
  if (segment.begin < segment.end) fetch(segment.sequence.first + segment.begin);
  const float A = load_float<c.A>(p.A.at(head)) * log2_e;
  const float dt_bias = load_float<c.dt_bias>(p.dt_bias.at(head));

  for_chunks<c>(p, segment, [&](int token, int length) {
    Gates::Mixing mixing;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = 2 * lane_id() + i < length;
      mixing.dt[i] = live ? p.step(raw[i].value(), dt_bias) : 0;
      mixing.sum[i] = live ? greater(A * mixing.dt[i], steepest) : 0;
    }
    fetch(token + length);
    Pending<c.dt>{p.dt.at(lesser(token + 4 * tile + 2 * lane_id(), end - 1), head)}.prefetch();
    Pending<c.dt>{p.dt.at(lesser(token + 4 * tile + 2 * lane_id() + 1, end - 1), head)}.prefetch();
    issue_loads_now();

    const float second = mixing.sum[1];
    mixing.sum[1] = running_sum(mixing.sum[0] + second);
    mixing.sum[0] = mixing.sum[1] - second;
    const float total = __shfl_sync(whole_warp, mixing.sum[1], warp_size - 1);
    Gates::Scaling scaling;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scaling.entry[i] = power_of_2(mixing.sum[i]);
      scaling.exit[i] = power_of_2(total - mixing.sum[i]) * mixing.dt[i];
    }

    if (cursor.lap() > 0) cursor->done.wait(cursor.lap() - 1);
    Gates& gates = cursor->gates[unit];
    gates.mixing[lane_id()] = mixing;
    gates.scaling[lane_id()] = scaling;
    if (lane_id() == 0) gates.total = total;
    cursor->filled.arrive_as_warp();
    cursor.next();
  });
}

}  // namespace plait::ssd
