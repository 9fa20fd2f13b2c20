// The ring of chunks in shared memory that a block's warps pass round.
//
//   copiers and gaters --filled--> mixers --mixed--> scanners --done--> copiers and gaters
#pragma once

#include "device/barrier.cuh"
#include "device/mma.cuh"
#include "ops/common/prefill/unit.cuh"

namespace plait::prefill {

inline constexpr int copy_threads = 64;

/// Beyond this log2 of a decay a state is gone anyway, and a larger step would swallow the digits
/// of later ones.
inline constexpr float steepest = -48;

template <auto c, class Gates>
struct RingMemory {
  struct Slot {
    Gates gates[c.gaters()];
    Barrier filled;  ///< B, C and the gates.
    Barrier
        stocked;  ///< x and z, which come later, since the last output must first leave x's place.
    Barrier mixed, done;
  };

  static constexpr int stage_panels = c.loaded_panels() + c.matrices();

  char panels[c.stages][stage_panels][Panel::bytes];
  Slot slots[c.stages];

  /// Every thread arrives for itself, since an arrival publishes only that thread's own accesses.
  PLAIT_INLINE void init() {
    if (thread_id() < c.stages) {
      slots[thread_id()].filled.init(copy_threads + warp_size * c.gaters());
      slots[thread_id()].stocked.init(copy_threads);
      slots[thread_id()].mixed.init(warpgroup_size);
      slots[thread_id()].done.init(warpgroup_size * c.units);
    }
  }
};

/// One role's place in the ring.
template <auto c, class Gates>
class Cursor {
 public:
  explicit PLAIT_INLINE Cursor(RingMemory<c, Gates>& memory, u32 chunk = 0)
      : memory_(memory),
        stage_(static_cast<int>(chunk % c.stages)),
        lap_(static_cast<int>(chunk / c.stages)) {}

  PLAIT_INLINE auto* operator->() const { return &memory_.slots[stage_]; }
  PLAIT_INLINE int lap() const { return lap_; }

  PLAIT_INLINE void next() {
    if (++stage_ == c.stages) {
      stage_ = 0;
      ++lap_;
    }
  }

  PLAIT_INLINE Panel B(int panel) const { return at(panel); }
  /// The scanners leave y in x's place.
  PLAIT_INLINE Panel x(int unit) const { return at(c.panels() + unit); }
  PLAIT_INLINE Panel C(int panel) const { return at(c.panels() + c.units + panel); }
  PLAIT_INLINE Panel z(int unit) const { return at(2 * c.panels() + c.units + unit); }
  PLAIT_INLINE Panel matrix(int index) const { return at(c.loaded_panels() + index); }

 private:
  PLAIT_INLINE Panel at(int panel) const {
    return {shared_address(memory_.panels) +
            (stage_ * RingMemory<c, Gates>::stage_panels + panel) * Panel::bytes};
  }

  RingMemory<c, Gates>& memory_;
  int stage_, lap_;
};

/// Waits for a chunk's B, C and gates. Unless the copy engine brought them, they came by ordinary
/// writes.
template <auto c, class Mma, class Gates>
PLAIT_INLINE void receive(const Cursor<c, Gates>& cursor, bool maybe_short) {
  cursor->filled.wait(cursor.lap());
  if (!c.bulk || maybe_short) Mma::share_writes();
}

/// Calls `chunk(packed position, length)` for each of the segment's chunks, in the order that every
/// role shares, and `keep` as `walk` does.
template <auto c, class Chunk, class Keep>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk, Keep keep) {
  walk<!c.summary>(p, segment.sequence, segment.begin, segment.end, tile, chunk, keep);
}

template <auto c, class Chunk>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk) {
  for_chunks<c>(p, segment, chunk, [](char* /*state*/, const Pool& /*pool*/) {});
}

}  // namespace plait::prefill
