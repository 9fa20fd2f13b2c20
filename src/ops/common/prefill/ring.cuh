// The ring of chunks in shared memory: a pipeline with four mbarriers to a stage.
//
//   barrier         arrive                        wait
//   BC_full         producers and gate warps      the warpgroup that makes M, and scanners
//   x_full          producers                     scanners
//   matrices_full   the warpgroup that makes M    scanners
//   empty           scanners                      producers and gate warps
#pragma once

#include "device/barrier.cuh"
#include "device/mma.cuh"
#include "ops/common/prefill/unit.cuh"

namespace plait::prefill {

inline constexpr int producer_threads = 64;

/// Beyond this log2 of a decay a state is gone anyway, and a larger step would swallow the digits
/// of later ones.
inline constexpr float min_log2_decay = -48;

template <auto c, class Gates>
struct RingMemory {
  struct Control {
    Gates gates[c.gate_warps()];
    Barrier BC_full;  ///< B, C and the gates.
    /// x and z, which come later, since the last output must first leave x's place.
    Barrier x_full;
    Barrier matrices_full, empty;
  };

  static constexpr int stage_panels = c.loaded_panels() + c.matrices();

  char panels[c.stages][stage_panels][Panel::bytes];
  Control controls[c.stages];

  /// Every thread arrives for itself, since an arrival publishes only that thread's own accesses.
  PLAIT_INLINE void init() {
    if (thread_id() < c.stages) {
      controls[thread_id()].BC_full.init(producer_threads + warp_size * c.gate_warps());
      controls[thread_id()].x_full.init(producer_threads);
      controls[thread_id()].matrices_full.init(warpgroup_size);
      controls[thread_id()].empty.init(warpgroup_size * c.units);
    }
  }
};

/// The stage that a role is at. `phase` counts its earlier uses, as `Barrier::wait` does.
template <auto c, class Gates>
class Stage {
 public:
  explicit PLAIT_INLINE Stage(RingMemory<c, Gates>& memory, u32 chunk = 0)
      : memory_(memory),
        index_(static_cast<int>(chunk % c.stages)),
        phase_(static_cast<int>(chunk / c.stages)) {}

  PLAIT_INLINE auto* operator->() const { return &memory_.controls[index_]; }
  PLAIT_INLINE int phase() const { return phase_; }

  PLAIT_INLINE void next() {
    if (++index_ == c.stages) {
      index_ = 0;
      ++phase_;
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
            (index_ * RingMemory<c, Gates>::stage_panels + panel) * Panel::bytes};
  }

  RingMemory<c, Gates>& memory_;
  int index_, phase_;
};

/// Waits for a chunk's B, C and gates. Unless TMA brought them, they came by ordinary
/// writes.
template <auto c, class Mma, class Gates>
PLAIT_INLINE void wait_for_BC(const Stage<c, Gates>& stage, bool maybe_short) {
  stage->BC_full.wait(stage.phase());
  if (!c.bulk || maybe_short) Mma::fence_proxy_async();
}

/// Calls `chunk(packed position, length)` for each of the segment's chunks, in the order that every
/// role shares, and `keep` as `walk` does.
template <auto c, class Chunk, class Keep>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk, Keep keep) {
  walk<!c.summary>(p, segment.sequence, segment.begin, segment.end, tile_size, chunk, keep);
}

template <auto c, class Chunk>
PLAIT_INLINE void for_chunks(const Params& p, const Segment& segment, Chunk chunk) {
  for_chunks<c>(p, segment, chunk, [](char* /*state*/, const Pool& /*pool*/) {});
}

}  // namespace plait::prefill
