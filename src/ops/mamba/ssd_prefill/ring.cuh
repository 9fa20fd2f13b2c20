// The ring of chunks in shared memory that a block's warps pass round.
//
//   copiers and gaters --filled--> mixers --mixed--> scanners --done--> copiers and gaters
#pragma once

#include "device/barrier.cuh"
#include "device/mma.cuh"
#include "ops/mamba/ssd_prefill/unit.cuh"

namespace plait::ssd {

inline constexpr int copy_threads = 64;

/// A unit's gates for one chunk. Decays are in log2. Past the chunk's end, dt is 0.
struct Gates {
  struct alignas(16) Mixing {
    float sum[2];  ///< Of the log decays up to and including this token.
    float dt[2];
  };
  struct alignas(16) Scaling {
    float entry[2];  ///< The decay from the chunk's start through this token.
    float exit[2];   ///< dt, times the decay from this token to the chunk's end.
  };
  struct alignas(8) ToBlockEnd {
    float dt[2];  ///< Times the decay from this token to the end of its block of 16.
  };

  // Each has a pair of neighbouring tokens, as a lane holds them.
  Mixing mixing[tile / 2];
  Scaling scaling[tile / 2];
  ToBlockEnd to_block_end[tile / 2];
  alignas(16) float block_sums[4];  ///< `sum` at the end of each block.
  float log_decay, decay;           ///< Over the whole chunk.
};

template <Config c>
struct RingMemory {
  struct Slot {
    Gates gates[c.units];
    Barrier filled, mixed, done;
  };

  char panels[c.stages][c.stage_panels()][Panel::bytes];
  Slot slots[c.stages];

  /// Every thread arrives for itself, since an arrival publishes only that thread's own accesses.
  PLAIT_INLINE void init() {
    if (thread_id() < c.stages) {
      slots[thread_id()].filled.init(copy_threads + warp_size * c.units);
      slots[thread_id()].mixed.init(warpgroup_size);
      slots[thread_id()].done.init(warpgroup_size * c.units);
    }
  }
};

/// One role's place in the ring.
template <Config c>
class Cursor {
 public:
  explicit PLAIT_INLINE Cursor(RingMemory<c>& memory) : memory_(memory) {}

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
  PLAIT_INLINE Panel mixing(int unit) const { return at(2 * c.panels() + c.units + unit); }
  PLAIT_INLINE Panel z(int unit) const { return at(2 * (c.panels() + c.units) + unit); }

 private:
  PLAIT_INLINE Panel at(int panel) const {
    return {shared_address(memory_.panels) + (stage_ * c.stage_panels() + panel) * Panel::bytes};
  }

  RingMemory<c>& memory_;
  int stage_ = 0, lap_ = 0;
};

/// Waits for a chunk. Unless the copy engine brought it, it came by ordinary writes.
template <Config c, class Mma>
PLAIT_INLINE void receive(const Cursor<c>& cursor, int length) {
  cursor->filled.wait(cursor.lap());
  if (!c.bulk || length < tile) Mma::share_writes();
}

/// Calls `chunk(packed position, length)` for each of the segment's chunks, in the order that every
/// role shares, and `keep` as `walk` does.
template <Config c, class Chunk, class Keep>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk, Keep keep) {
  prefill::walk<!c.summary>(p, segment.sequence, segment.begin, segment.end, tile, chunk, keep);
}

template <Config c, class Chunk>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk) {
  for_chunks<c>(p, segment, chunk, [](char* /*state*/, const Pool& /*pool*/) {});
}

}  // namespace plait::ssd
