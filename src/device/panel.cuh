// A panel is 64 rows of 64 16-bit elements in shared memory, aligned to 1,024 bytes. Chunk c of row
// r lies at position c ^ (r % 8): the 128-byte swizzle that tensor maps and wgmma both know.
#pragma once

#include "device/async_copy.cuh"
#include "device/grid.cuh"

namespace plait {

struct Panel {
  static constexpr int size = 64;
  static constexpr int bytes = size * size * 2;

  u32 address;

  PLAIT_INLINE u32 at(u32 row, u32 chunk) const {
    return address + row * 128 + (chunk ^ row % 8) * 16;
  }
};

/// Up to a panel's worth of a tensor in global memory. `columns` is a multiple of 8.
struct GlobalPanel {
  char* first;
  i64 row_stride;
  int rows, columns;
};

/// Copies between panels and global memory aligned to `alignment` bytes, shared among `threads`
/// threads.
template <int alignment, int threads>
class PanelCopier {
 public:
  static constexpr bool asynchronous = copies_are_asynchronous<alignment>;

  explicit PLAIT_INLINE PanelCopier(u32 thread) : row_(thread / 8), chunk_(thread % 8) {}

  /// The rest of the panel becomes zero.
  PLAIT_INLINE void load(Panel panel, const GlobalPanel& global) const {
    for_chunks(panel, global, [&](u32 to, const char* from, bool live) {
      copy_chunk<alignment>(to, from, live ? 16 : 0, global.first);
    });
  }

  PLAIT_INLINE void store(const GlobalPanel& global, Panel panel) const {
    for_chunks(panel, global, [&](u32 from, char* to, bool live) {
      store_chunk<alignment>(to, load_shared_chunk(from), live ? 16 : 0);
    });
  }

 private:
  template <class Visit>
  PLAIT_INLINE void for_chunks(Panel panel, const GlobalPanel& global, Visit visit) const {
    constexpr int step = threads / 8;
    static_assert(step % 8 == 0, "a thread must keep its place in the swizzle");
    const u32 in_panel = panel.at(row_, chunk_);
    char* in_global = global.first + row_ * global.row_stride + chunk_ * 16L;
    const int rows = static_cast<int>(chunk_) * 8 < global.columns ? global.rows : 0;
#pragma unroll(alignment == 16 ? 4 : 2)
    for (int row = 0; row < Panel::size; row += step, in_global += step * global.row_stride) {
      visit(in_panel + row * 128, in_global, row + static_cast<int>(row_) < rows);
    }
  }

  u32 row_, chunk_;
};

}  // namespace plait
