// pool[slot] = 0 for each request that has no initial state.
//
// Bound by memory. A row of blocks owns one request, and strides through its slot in each pool.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/states/reset_states/params.h"

namespace plait::reset {

template <int unit>
PLAIT_INLINE void zero_units(const Pool& pool, i64 slot) {
  const i64 step = i64{gridDim.x} * blockDim.x;
  for (i64 i = i64{grid_across()} * blockDim.x + thread_id(); i < pool.units; i += step) {
    store_chunk<unit>(pool.at(slot, i), {}, unit);
  }
}

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  if (grid_item() >= p.requests) return;
#pragma unroll 1
  for (const Pool& pool : p.pools) {
    const i64 slot = slot_to_zero(p, pool, grid_item());
    if (slot == no_slot) continue;
    states::with_unit(pool, [&]<int unit>() { zero_units<unit>(pool, slot); });
  }
}

}  // namespace plait::reset
