// Which tokens a block of a chunked kernel owns.
//
// Only the device knows the lengths, so the grid has a row for each segment slot (params.h), then
// one for each sequence. A long sequence's segments run on its slots' rows, which start first; its
// own row has nothing to do. A short one runs on its own row, and its slots have nothing to do.
#pragma once

#include "device/grid.cuh"
#include "ops/common/prefill/protocol.h"

namespace plait::prefill {

struct Segment {
  Sequence sequence;  ///< Not live if the block has nothing to do.
  int begin, end;
  int first_segment_slot;  ///< The sequence's.
  int ordinal;             ///< Among the sequence's segments, or -1 if it is not cut.
  int count = 1;           ///< Of those.
};

/// The block's row, among all segment slots and sequences.
PLAIT_INLINE int item_of(const Params& p) { return grid_item() + p.skipped_items; }

/// The last sequence that starts at or before `token`. The warp tries 32 at a time.
PLAIT_INLINE int find_sequence(const Packing& packing, i64 token) {
  int low = 0;
  for (int count = packing.sequences; count > 1;) {
    const int step = ceil_div(count, warp_size);
    const bool started =
        lane_id() * step < count && packing.offset(low + lane_id() * step) <= token;
    const int skipped = greater(__popc(__ballot_sync(whole_warp, started)) - 1, 0) * step;
    low += skipped;
    count = lesser(step, count - skipped);
  }
  return low;
}

/// With `previous`, it has the tokens of the segment before its own; the first has none.
template <bool previous = false>
PLAIT_INLINE Segment segment_of(const Params& p, int item) {
  const bool in_segment_slot = item < p.segment_slots;
  const int index =
      in_segment_slot ? find_sequence(p.packing, i64{item} * p.span) : item - p.segment_slots;
  if (index >= p.packing.sequences) return {};
  const Sequence sequence = sequence_of(p, index);
  if (!in_segment_slot && (p.segment_slots == 0 || sequence.length <= p.span))
    return {sequence, 0, sequence.length, 0, -1};

  const u32 span = p.span;
  const auto slots_before = [&](u32 token) { return static_cast<int>(ceil_div(token, span)); };
  const int first_segment_slot = slots_before(sequence.first);
  const int count = lesser(slots_before(sequence.first + sequence.length) - first_segment_slot,
                           slots_before(sequence.length));
  if (count < 2) return in_segment_slot ? Segment{} : Segment{sequence, 0, sequence.length, 0, -1};

  const int ordinal = item - first_segment_slot;
  if (!in_segment_slot || ordinal < 0 || ordinal >= count) return {};
  // Spans are whole chunks, so there are at least as many chunks as segments.
  const int chunks = ceil_div(sequence.length, chunk_tokens);
  const int fair = chunks * p.first_weight / (p.first_weight + segment_weight * (count - 1));
  const int first = clamped(fair, 1, chunks - (count - 1));
  const auto boundary = [&](int i) {
    const int before = first + (chunks - first) * (i - 1) / (count - 1);
    return i > 0 ? lesser(before * chunk_tokens, sequence.length) : 0;
  };
  const int own = previous ? ordinal - 1 : ordinal;
  return {sequence, boundary(own), boundary(own + 1), first_segment_slot, ordinal, count};
}

/// The segment slot that a row of a `first_segments_only` launch looks for a first segment at. It
/// has a row for each sequence if they are few, and otherwise for each segment slot but the last.
PLAIT_INLINE int find_first_segment_slot(const Params& p, int row) {
  if (p.packing.sequences >= p.segment_slots) return row;
  if (row >= p.packing.sequences) return p.segment_slots;
  const auto [first, end] = p.packing.span(row);
  // Or a short sequence would find the next one's.
  return end - first > p.span ? static_cast<int>(ceil_div<u32>(first, p.span)) : p.segment_slots;
}

}  // namespace plait::prefill
