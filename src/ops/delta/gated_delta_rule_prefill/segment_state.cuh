// A unit's state through a segment: where it starts, and where it is left (chunked.cuh).
#pragma once

#include "device/parts.cuh"
#include "ops/common/prefill/state.cuh"
#include "ops/delta/gated_delta_rule_prefill/params.h"

namespace plait::delta_prefill {

using prefill::Segment;

template <auto c>
class SegmentState : public prefill::StateAccumulator<c> {
 public:
  PLAIT_INLINE SegmentState(const Params& p, int unit) : p_(p), unit_(unit) {}

  PLAIT_INLINE const prefill::Unit<c>& unit() const { return unit_; }

  PLAIT_INLINE void start(const Segment& segment) {
    if constexpr (c.summary) {
      const int first =
          unit_.channel - c.head_units() * tile_size + Fragment::row(0) - Fragment::column(0);
      this->for_pairs([&](float(&pair)[2], int panel, int i) {
        const int ahead = first + i % 2 * 8 - (panel * tile_size + i / 2 * 8);
        pair[0] = ahead == 0 ? 1 : 0;
        pair[1] = ahead == 1 ? 1 : 0;
      });
    } else {
      if constexpr (c.initial != DType::none) {
        if (segment.ordinal <= 0 && segment.sequence.initial != nullptr)
          this->load(segment.sequence.initial, p_.initial, unit_);
      }
      // The earlier launches touch only sequences that are cut.
      if (segment.ordinal <= 0) return;
      wait_for_previous_kernel();  // Every write of the segment comes after a scanner's.
      for_summary(segment.first_segment_slot + segment.ordinal - 1,
                  [](float(&pair)[2], char* from) { load_pair<DType::float32, true>(from, pair); });
    }
  }

  /// As a checkpoint, or a final state.
  PLAIT_INLINE void keep(char* slot, const prefill::Pool& pool) {
    if constexpr (c.kept != DType::none) this->store(slot, pool, unit_);
  }

  /// Leaves what the later launches need of the segment in the workspace.
  PLAIT_INLINE void finish(const Segment& segment) {
    if (!c.summary && !p_.first_segments_only) return;
    const int segment_slot = segment.first_segment_slot + segment.ordinal;
    if (c.summary && unit_.channel >= c.head_units() * tile_size)
      return store_transition(segment_slot);
    for_summary(segment_slot,
                [](float(&pair)[2], char* to) { store_pair<DType::float32, true>(to, pair); });
  }

 private:
  // A segment's summary, and in the end the state after it, are in its slot of the workspace.
  PLAIT_INLINE char* summary(int segment_slot) const {
    const int unit = unit_.head * (c.head_units() + c.panels()) + unit_.channel / tile_size;
    return p_.summaries.at(segment_slot, unit);
  }

  // As the right operand of state_passing.cuh: blocks of 16 x 16, each in two parts, as its lanes
  // hold them.
  PLAIT_INLINE void store_transition(int segment_slot) const {
    Chunk* blocks = reinterpret_cast<Chunk*>(summary(segment_slot) +
                                             i64{Fragment::first_row()} * c.summary_row_bytes()) +
                    lane_id();
#pragma unroll
    for (int block = 0; block < 4 * c.panels(); ++block) {
      Chunk parts[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = this->panels[block / 4].value[block % 4 * 4 + i];
        const auto split = Parts<DType::bfloat16, 2>::of(pair[0], pair[1]);
        parts[0].word[i] = transposed_block(split.part[0]);
        parts[1].word[i] = transposed_block(split.part[1]);
      }
      blocks[2L * block * warp_size] = parts[0];
      blocks[(2L * block + 1) * warp_size] = parts[1];
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_summary(int segment_slot, Visit visit) {
    char* first = summary(segment_slot) + i64{Fragment::row(0)} * c.summary_row_bytes() +
                  4L * Fragment::column(0);
    this->for_pairs([&](float(&pair)[2], int panel, int i) {
      visit(pair,
            first + i % 2 * 8L * c.summary_row_bytes() + 4L * (panel * tile_size + i / 2 * 8));
    });
  }

  const Params& p_;
  prefill::Unit<c> unit_;
};

/// Whether this launch has work on the block's segment.
template <auto c>
PLAIT_INLINE bool is_live(const Params& p, const Segment& segment) {
  return segment.sequence.live &&
         (c.summary ? segment.ordinal > 0 && segment.ordinal + 1 < segment.count
                    : p.first_segments_only == (segment.ordinal == 0));
}

/// Takes this launch's place among the call's, and finds the block's segment.
template <auto c>
PLAIT_INLINE Segment open_segment(const Params& p) {
  if (p.waits_first) wait_for_previous_kernel();
  if (c.summary || p.first_segments_only || p.dependent) release_next_kernel();
  return prefill::segment_of(p, p.first_segments_only
                                    ? prefill::find_first_segment_slot(p, grid_item())
                                    : prefill::item_of(p));
}

/// State passing waits for the first segments' launch alone, which must so outlast the summaries.
PLAIT_INLINE void outlast_summaries(const Params& p) {
  if (p.first_segments_only && grid_across() == 0 && grid_item() == 0) wait_for_previous_kernel();
}

}  // namespace plait::delta_prefill
