// Checked tensors as kernels and CPU back ends see them. Compiled for host and device.
#pragma once

#include "core/base.h"

namespace plait {

/// Strides count bytes, and are 0 on an axis that is absent or of size 1.
template <int Rank>
struct View {
  char* data;
  i64 stride[Rank];

  template <class... Index>
  PLAIT_INLINE char* at(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    char* address = data;
    int axis = 0;
    ((address += index * stride[axis++]), ...);
    return address;
  }
};

/// With its last two axes swapped.
template <int Rank>
constexpr View<Rank> transposed(View<Rank> view) {
  const i64 last = view.stride[Rank - 1];
  view.stride[Rank - 1] = view.stride[Rank - 2];
  view.stride[Rank - 2] = last;
  return view;
}

/// A vector or table of integers whose width is a run-time value.
struct Indices {
  View<2> view;
  int bytes;  ///< 4 or 8; flags may also have 1.

  /// An entry's first and last four bytes. Two unconditional loads, because a branch on the width
  /// would hold back the loads that follow.
  struct Raw {
    u32 low;
    int high;
  };

  [[nodiscard]] PLAIT_INLINE Raw read(i64 row, int column = 0) const {
    const char* address = view.at(row, column);
    return {*reinterpret_cast<const u32*>(address),
            *reinterpret_cast<const int*>(address + bytes - 4)};
  }

  [[nodiscard]] PLAIT_INLINE i64 value(Raw raw) const {
    return static_cast<i64>(static_cast<u64>(bytes == 8 ? raw.high : raw.high >> 31) << 32 |
                            raw.low);
  }

  PLAIT_INLINE i64 operator()(i64 row, int column = 0) const { return value(read(row, column)); }

  PLAIT_INLINE bool flag(i64 row) const {
    return bytes == 1 ? *view.at(row) != 0 : (*this)(row) != 0;
  }
};

inline constexpr i64 no_slot = -1;

/// `slot` if it addresses a state, and `no_slot` if it is the pad id or outside the pool.
PLAIT_INLINE i64 live_slot(i64 slot, i64 slots, i64 pad_slot_id) {
  return static_cast<u64>(slot) < static_cast<u64>(slots) && slot != pad_slot_id ? slot : no_slot;
}

}  // namespace plait
