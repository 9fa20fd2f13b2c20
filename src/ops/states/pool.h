// A pool of any dtype and strides, as plain bytes. Compiled for host and device.
#pragma once

#include "core/view.h"

namespace plait::states {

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

  /// The units from `index` on that are contiguous.
  [[nodiscard]] PLAIT_INLINE i64 run_at(i64 index) const { return size[0] - index % size[0]; }
};

/// Calls `visit` with the pool's unit as its template argument, unless the pool is empty.
template <class Visit>
PLAIT_INLINE void with_unit(const Pool& pool, Visit visit) {
  if (pool.unit == 16) visit.template operator()<16>();
  if (pool.unit == 8) visit.template operator()<8>();
  if (pool.unit == 4) visit.template operator()<4>();
  if (pool.unit == 2) visit.template operator()<2>();
  if (pool.unit == 1) visit.template operator()<1>();
}

/// The family's kernels stride through a request's slots with a row of blocks.
struct Config {
  int warps;
  PLAIT_FIELDS(warps)

  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] static constexpr int blocks_per_sm() { return 1; }
};

}  // namespace plait::states
