// The two producer warps, which load the ring's panels and store the outputs from them.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/common/prefill/ring.cuh"

namespace plait::prefill {

/// A short chunk never goes by tensor map, whose box would take in a neighbour's rows: a NaN there
/// would survive any mask, and the store would overwrite them.
template <auto c, class Gates>
class Producer {
 public:
  PLAIT_INLINE Producer(const TiledParams& p, RingMemory<c, Gates>& memory)
      : p_(p), stage_(memory) {}

  PLAIT_INLINE void run(const Segment& segment) {
    for_chunks<c>(p_, segment, [&](int token, int length) {
      if (stage_.phase() > 0) stage_->empty.wait(stage_.phase() - 1);
      load(token, length, stage_->BC_full, c.group_panels(),
           [&](auto each) { for_group_panels(each); });
      if (stage_.phase() > 0) start_store();
      finish_store();
      load(token, length, stage_->x_full, c.loaded_panels() - c.group_panels(),
           [&](auto each) { for_unit_panels(each); });
      advance({token, length});
    });

    for (int left = c.stages; left > 0; --left, advance({})) {
      if (stage_.phase() == 0) continue;
      stage_->empty.wait(stage_.phase() - 1);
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
    stage_.next();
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
      load(stage_.B(i), p_.B_map, p_.B, group, i * tile_size, c.dstate - i * tile_size);
      if (!c.summary)
        load(stage_.C(i), p_.C_map, p_.C, group, i * tile_size, c.dstate - i * tile_size);
    }
  }

  template <class Load>
  PLAIT_INLINE void for_unit_panels(Load load) const {
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const Unit<c> unit(i);
      load(stage_.x(i), p_.x_map, p_.x, unit.head, unit.channel, unit.channels);
      if (c.gated()) load(stage_.z(i), p_.z_map, p_.z, unit.head, unit.channel, unit.channels);
    }
  }

  template <class ForPanels>
  PLAIT_INLINE void load(int token, int length, Barrier& arrived, int panels,
                         ForPanels for_panels) {
    if constexpr (c.bulk) {
      if (length == tile_size) {
        if (!leader()) return arrived.arrive();
        arrived.arrive_expect_tx(panels * Panel::bytes);
        return for_panels(
            [&](Panel to, const TensorMap& map, const View<3>& /*view*/, int head, int column,
                int /*columns*/) { tma_load(to.address, map, token, head, column, arrived); });
      }
    }
    token = pin_register(token);  // Or the addresses would be worked out for bulk chunks too.
    for_panels([&](Panel to, const TensorMap& /*map*/, const View<3>& view, int head, int column,
                   int columns) {
      panels_.load(to, {view.at(token, head, column), view.stride[0], length, columns});
    });
    panels_.asynchronous ? arrived.arrive_after_copies() : arrived.arrive();
  }

  // Sends off the output of the chunk that had this stage before.
  PLAIT_INLINE void start_store() {
    if (c.summary) return;
    const int token = in_ring_[0].token;
    const int length = in_ring_[0].length;
    if (c.bulk && length == tile_size) {
      if constexpr (c.bulk) store_in_bulk(token);
      return;
    }
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      const Unit<c> unit(i);
      char* first = p_.out.at(pin_register(token), unit.head, unit.channel);
      panels_.store({first, p_.out.stride[0], length, unit.channels}, stage_.x(i));
    }
  }

  PLAIT_INLINE void store_in_bulk(int token) const {
    if (!leader()) return;
    // For the scanners' writes. It is slow, so it is here, off their path.
    fence_proxy_async();
#pragma unroll
    for (int i = 0; i < c.units; ++i) {
      tma_store(p_.out_map, token, Unit<c>(i).head, Unit<c>(i).channel, stage_.x(i).address);
    }
  }

  // Waits until the output has left x's panels.
  PLAIT_INLINE void finish_store() {
    if (c.summary) return;
    if constexpr (c.bulk) {
      if (leader()) drain_bulk_stores();
    }
    sync_threads<1, producer_threads>();
  }

  const TiledParams& p_;
  Stage<c, Gates> stage_;
  Run in_ring_[c.stages] = {};  // Oldest first.
  PanelCopier<c.alignment, producer_threads> panels_{threadIdx.x};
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
  // The call's last launch must outlast the others. Blocks with nothing to do leave at once.
  if (grid_across() == 0 && grid_item() == 0) wait_for_previous_kernel();
  if (item_of(p) < p.segment_slots) return;
  for_dead_rows(p, item_of(p) - p.segment_slots, [&](i64 token) {
    const int item = thread_id() % warpgroup_size;
    const Unit<c> unit(item / tile_size);
    if (item / tile_size < c.units && item % tile_size < unit.channels) {
      store_bits<c.input>(p.out.at(token, unit.head, unit.channel + item % tile_size), 0);
    }
  });
}

}  // namespace plait::prefill
