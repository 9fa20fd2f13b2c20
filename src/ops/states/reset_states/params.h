// What host and device share.
#pragma once

#include "core/view.h"

namespace plait::reset {

struct Config {
  int warps;
  PLAIT_FIELDS(warps)

  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] static constexpr int blocks_per_sm() { return 1; }
};

/// A pool whose slot is `units` pieces of `unit` bytes, the widest that its strides allow. Axis 0
/// is a contiguous run of them; further axes exist only if the slot has gaps.
struct Pool {
  static constexpr int max_axes = 6;

  char* data;
  i64 slots, slot_stride, units;
  int unit, axes;
  i64 size[max_axes], stride[max_axes];

  [[nodiscard]] PLAIT_INLINE char* at(i64 slot, i64 index) const {
    char* address = data + slot * slot_stride;
    for (int axis = 0; axis + 1 < axes; index /= size[axis++]) {
      address += index % size[axis] * stride[axis];
    }
    return address + index * stride[axes - 1];
  }
};

struct Params {
  Pool pools[2];
  Indices slots, has_initial_state;
  i64 pad_slot_id;
  int requests;
};

PLAIT_INLINE i64 slot_to_zero(const Params& p, const Pool& pool, i64 request) {
  const i64 slot = live_slot(p.slots(request), pool.slots, p.pad_slot_id);
  return p.has_initial_state.flag(request) ? no_slot : slot;
}

}  // namespace plait::reset
