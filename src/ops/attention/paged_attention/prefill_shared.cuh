// The prefill kernel's shared memory, and the queue that tells its warps what to work on.
#pragma once

#include "ops/attention/mainloop.cuh"
#include "ops/attention/paged_attention/prefill_schedule.h"

namespace plait::attention {

/// It has at least one slice. One with no rows ends the queue.
struct Task {
  Piece piece;
  Scales scales;

  PLAIT_INLINE int rows() const { return piece.header.tile.rows; }
};

/// Of K or of V.
template <Config c>
struct RingState {
  StageBarriers<c.stages> barriers;
  Barrier landed[c.stages];  ///< A stage has 8-bit numbers, still to be widened.
};

template <Config c>
struct PrefillShared {
  static constexpr int stage_bytes = c.slice * c.head_dim * 2;
  static constexpr int queued = 3;

  char queries[c.warps / 4][64 * c.head_dim * 2];
  char stages[2][c.stages][stage_bytes];  ///< K, then V.
  Task tasks[queued];
  StageBarriers<queued> queue;
  RingState<c> rings[2];
  Barrier stale_values_landed;
  CostTotals totals[c.all_warps()];
  Start start;
};

/// Where TMA puts a `line` of a `key` in a stage. 8-bit numbers land inside the space that they
/// fill once widened: 128 of them in its second line, and a granule's 64 in its first half.
template <Config c>
PLAIT_INLINE u32 landing_offset(u32 key, u32 line) {
  constexpr u32 line_stride = SwizzledMatrix<c.slice>::line_stride;
  if (c.cache_size() == 2) return line * line_stride + key * 128;
  if (c.line_bytes() == 128) return (2 * line + 1) * line_stride + key * 128;
  return line * line_stride + key / granule * granule * 128 + key % granule * 64;
}

/// A warp's end of the queue.
template <Config c>
class TaskReader {
 public:
  /// The consumers, the two loaders and the wideners.
  static constexpr int warps = c.warps + 2 + c.wideners();

  explicit PLAIT_INLINE TaskReader(PrefillShared<c>& shared) : shared_(shared) {}

  PLAIT_INLINE const Task& front() const { return wait(cursor_); }

  PLAIT_INLINE const Task& second() const {
    Cursor next = cursor_;
    next.advance();
    return wait(next);
  }

  /// Calls `visit(task)` with each task as it comes to the front.
  template <class Visit>
  PLAIT_INLINE void for_each(Visit visit) {
#pragma unroll 1
    for (;; cursor_.advance()) {
      const Task& task = front();
      if (uniform(task.rows()) == 0) return;
      visit(task);
      shared_.queue.empty[cursor_.stage].arrive();
    }
  }

 private:
  using Cursor = RingCursor<PrefillShared<c>::queued>;

  PLAIT_INLINE const Task& wait(const Cursor& at) const {
    shared_.queue.full[at.stage].wait(at.phase);
    return shared_.tasks[at.stage];
  }

  PrefillShared<c>& shared_;
  Cursor cursor_;
};

}  // namespace plait::attention
