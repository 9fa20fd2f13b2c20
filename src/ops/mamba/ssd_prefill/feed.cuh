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
      if (cursor_.lap() > 0) start_store();
      if (c.bulk && length == tile) {
        if constexpr (c.bulk) load_in_bulk(token);
      } else {
        load_by_threads(token, length);
      }
      advance({token, length});
    });

    for (int left = c.stages; left > 0; --left, advance({})) {
      if (cursor_.lap() > 0) start_store();
    }
    finish_store();
  }

 private:
  struct Run {
    int token, length;
  };

  static constexpr int loaded_panels = c.stage_panels() - (c.summary ? 0 : c.units);

  static PLAIT_INLINE bool leader() { return thread_id() == 0; }

  PLAIT_INLINE void advance(Run newest) {
    cursor_.next();
#pragma unroll
    for (int i = 0; i + 1 < c.stages; ++i) in_ring_[i] = in_ring_[i + 1];
    in_ring_[c.stages - 1] = newest;
  }

  // Each calls `load(panel, map, view, head, first column, columns)`.
  template <class Load>
  PLAIT_INLINE void for_group_panels(Load load) const {
    const int group = Unit<c>(0).group();
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      load(cursor_.B(i), p_.B_map, p_.B, group, i * tile, c.dstate - i * tile);
      if (!c.summary) load(cursor_.C(i), p_.C_map, p_.C, group, i * tile, c.dstate - i * tile);
    }
  }

  template <class Load>
  PLAIT_INLINE void for_unit_panels(Load load) const {
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const Unit<c> unit(i);
      load(cursor_.x(i), p_.x_map, p_.x, unit.head, unit.channel, unit.channels);
      if (c.gated()) load(cursor_.z(i), p_.z_map, p_.z, unit.head, unit.channel, unit.channels);
    }
  }

  PLAIT_INLINE void load_in_bulk(int token) {
    const auto load = [&](Panel to, const TensorMap& map, const View<3>& /*view*/, int head,
                          int column, int /*columns*/) {
      box_load(to.address, map, token, head, column, cursor_->filled);
    };
    if (leader()) {
      cursor_->filled.arrive_expecting(loaded_panels * Panel::bytes);
      for_group_panels(load);
    }
    finish_store();
    if (leader()) for_unit_panels(load);
    if (!leader()) cursor_->filled.arrive();
  }

  PLAIT_INLINE void load_by_threads(int token, int length) {
    token = here(token);  // Or the addresses would be worked out for bulk chunks too.
    const auto load = [&](Panel to, const TensorMap& /*map*/, const View<3>& view, int head,
                          int column, int columns) {
      panels_.load(to, {view.at(token, head, column), view.stride[0], length, columns});
    };
    for_group_panels(load);
    finish_store();
    for_unit_panels(load);
    panels_.asynchronous ? cursor_->filled.arrive_after_copies() : cursor_->filled.arrive();
  }

  // Waits for the chunk that had this stage a lap ago, and sends its output off.
  PLAIT_INLINE void start_store() {
    cursor_->done.wait(cursor_.lap() - 1);
    if (c.summary) return;
    const int token = in_ring_[0].token;
    const int length = in_ring_[0].length;
    if (c.bulk && length == tile) {
      if constexpr (c.bulk) store_in_bulk(token);
      return;
    }
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const Unit<c> unit(i);
      char* first = p_.out.at(here(token), unit.head, unit.channel);
      panels_.store({first, p_.out.stride[0], length, unit.channels}, cursor_.x(i));
    }
  }

  PLAIT_INLINE void store_in_bulk(int token) const {
    if (!leader()) return;
    fence_for_copy_engine();  // For the scanners' writes. It is slow, so it is here, off their
                              // path.
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      box_store(p_.out_map, token, Unit<c>(i).head, Unit<c>(i).channel, cursor_.x(i).address);
    }
  }

  // Waits until the output has left x's panels.
  PLAIT_INLINE void finish_store() {
    if (c.summary) return;
    if constexpr (c.bulk) {
      if (leader()) drain_bulk_stores();
    }
    sync_threads<1, copy_threads>();
  }

  const Params& p_;
  Cursor<c> cursor_;
  Run in_ring_[c.stages] = {};  // Oldest first.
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
      mixing.dt[i] = live ? p.step_size(raw[i].value(), dt_bias) : 0;
      mixing.sum[i] = live ? greater(A * mixing.dt[i], steepest) : 0;
    }
    fetch(token + length);
    // Neighbouring units share dt's lines, so between them they prefetch the even and odd tokens.
    const int ahead = token + 4 * tile + 2 * lane_id() + Unit<c>(unit).index % 2;
    Pending<c.dt>{p.dt.at(lesser(ahead, end - 1), head)}.prefetch();
    issue_loads_now();

    const float second = mixing.sum[1];
    mixing.sum[1] = running_sum(mixing.sum[0] + second);
    mixing.sum[0] = mixing.sum[1] - second;
    const float total = __shfl_sync(whole_warp, mixing.sum[1], warp_size - 1);
    const float block_sum = __shfl_sync(whole_warp, mixing.sum[1], lane_id() | 7);
    Gates::Scaling scaling;
    Gates::ToBlockEnd to_block_end;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scaling.entry[i] = power_of_2(mixing.sum[i]);
      to_block_end.dt[i] = power_of_2(block_sum - mixing.sum[i]) * mixing.dt[i];
      scaling.exit[i] = power_of_2(total - mixing.sum[i]) * mixing.dt[i];
    }

    if (cursor.lap() > 0) cursor->done.wait(cursor.lap() - 1);
    Gates& gates = cursor->gates[unit];
    gates.mixing[lane_id()] = mixing;
    gates.scaling[lane_id()] = scaling;
    gates.to_block_end[lane_id()] = to_block_end;
    if (lane_id() % 8 == 7) gates.block_sums[lane_id() / 8] = block_sum;
    if (lane_id() == warp_size - 1) {
      gates.log_decay = total;
      gates.decay = scaling.entry[1];
    }
    cursor->filled.arrive();
    cursor.next();
  });
}

}  // namespace plait::ssd
