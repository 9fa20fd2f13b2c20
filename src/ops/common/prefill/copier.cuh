// The two warps that fill the ring's panels, and carry the outputs away.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/common/prefill/ring.cuh"

namespace plait::prefill {

/// A short chunk never goes by tensor map, whose box would take in a neighbour's rows: a NaN there
/// would survive any mask, and the store would overwrite them.
template <auto c, class Gates>
class Copier {
 public:
  PLAIT_INLINE Copier(const TiledParams& p, RingMemory<c, Gates>& memory)
      : p_(p), cursor_(memory) {}

  PLAIT_INLINE void run(const Segment& segment) {
    for_chunks<c>(p_, segment, [&](int token, int length) {
      if (cursor_.lap() > 0) cursor_->done.wait(cursor_.lap() - 1);
      load(token, length, cursor_->filled, c.group_panels(),
           [&](auto each) { for_group_panels(each); });
      if (cursor_.lap() > 0) start_store();
      finish_store();
      load(token, length, cursor_->stocked, c.loaded_panels() - c.group_panels(),
           [&](auto each) { for_unit_panels(each); });
      advance({token, length});
    });

    for (int left = c.stages; left > 0; --left, advance({})) {
      if (cursor_.lap() == 0) continue;
      cursor_->done.wait(cursor_.lap() - 1);
      start_store();
    }
    finish_store();
  }

 private:
  struct Run {
    int token, length;
  };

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

  template <class ForPanels>
  PLAIT_INLINE void load(int token, int length, Barrier& arrived, int panels,
                         ForPanels for_panels) {
    if constexpr (c.bulk) {
      if (length == tile) {
        if (!leader()) return arrived.arrive();
        arrived.arrive_expecting(panels * Panel::bytes);
        return for_panels(
            [&](Panel to, const TensorMap& map, const View<3>& /*view*/, int head, int column,
                int /*columns*/) { box_load(to.address, map, token, head, column, arrived); });
      }
    }
    token = here(token);  // Or the addresses would be worked out for bulk chunks too.
    for_panels([&](Panel to, const TensorMap& /*map*/, const View<3>& view, int head, int column,
                   int columns) {
      panels_.load(to, {view.at(token, head, column), view.stride[0], length, columns});
    });
    panels_.asynchronous ? arrived.arrive_after_copies() : arrived.arrive();
  }

  // Sends off the output of the chunk that had this stage a lap ago.
  PLAIT_INLINE void start_store() {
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

  const TiledParams& p_;
  Cursor<c, Gates> cursor_;
  Run in_ring_[c.stages] = {};  // Oldest first.
  PanelCopier<c.alignment, copy_threads> panels_{threadIdx.x};
};

template <auto c>
PLAIT_INLINE void prefetch_maps(const TiledParams& p) {
  if (!c.bulk || thread_id() != 0) return;
  prefetch_map(p.x_map);
  prefetch_map(p.B_map);
  if (!c.summary) prefetch_map(p.C_map);
  if (!c.summary) prefetch_map(p.out_map);
}

/// One warpgroup zeroes the block's channels of the rows that fall to it.
template <auto c>
PLAIT_INLINE void zero_dead_rows(const TiledParams& p) {
  wait_for_previous_kernel();
  if (item_of(p) < p.stations) return;
  for_dead_rows(p, item_of(p) - p.stations, [&](i64 token) {
    const int item = thread_id() % warpgroup_size;
    const Unit<c> unit(item / tile);
    if (item / tile < c.units && item % tile < unit.channels) {
      store_bits<c.input>(p.out.at(token, unit.head, unit.channel + item % tile), 0);
    }
  });
}

}  // namespace plait::prefill
