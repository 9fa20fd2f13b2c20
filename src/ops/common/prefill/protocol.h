// A sequence's tokens, where its state comes from, and where it goes. Every algorithm and the CPU
// use these. Everything read here comes from the device, so it is clamped or skipped.
#pragma once

#include "ops/common/prefill/params.h"

namespace plait::prefill {

struct Sequence {
  int index;
  int first, length;
  bool live;      ///< If not, its slot is a pad: it touches no state and its outputs are zero.
  char* initial;  ///< Null to start from zero.
  char* final;    ///< Null if not kept.
};

PLAIT_INLINE Sequence sequence_of(const Params& p, int index) {
  const auto given = [](const Indices& indices) { return indices.view.data != nullptr; };
  const auto [first, end] = p.packing.span(index);
  const i64 source =
      given(p.source) ? live_slot(p.source(index), p.source_slots, p.pad_slot_id) : index;
  const i64 destination =
      given(p.destination) ? live_slot(p.destination(index), p.final.slots, p.pad_slot_id) : source;
  const bool resumes = !given(p.has_initial_state) || p.has_initial_state.flag(index);
  const auto in = [](const Pool& pool, i64 slot) {
    return slot != no_slot && slot < pool.slots ? pool.view.at(slot) : nullptr;
  };
  return {index,
          static_cast<int>(first),
          static_cast<int>(end - first),
          source != no_slot,
          resumes ? in(p.initial, source) : nullptr,
          in(p.final, destination)};
}

/// -1 for none. One past the end means the end, which for a sequence of no tokens is 0.
PLAIT_INLINE int checkpoint_offset(const Params& p, const Sequence& sequence, int checkpoint) {
  const i64 given = p.checkpoint_offsets(sequence.index, checkpoint);
  return given > 0 ? static_cast<int>(lesser<i64>(given, sequence.length)) : -1;
}

/// The first checkpoint after `position`, or else `end`.
template <bool keeping = true>
PLAIT_INLINE int next_stop(const Params& p, const Sequence& sequence, int position, int end) {
  for (int i = 0; keeping && i < p.checkpoints; ++i) {
    const int offset = checkpoint_offset(p, sequence, i);
    if (offset > position) end = lesser(end, offset);
  }
  return end;
}

/// Cuts tokens `begin` to `end` of a sequence into runs of at most `size`, and calls
/// `run(packed position, length)` for each. A run ends wherever a state is to be kept, at which
/// `keep(state, pool)` is called. With `keeping` false, runs ignore those places.
template <bool keeping = true, class Run, class Keep>
PLAIT_INLINE void walk(const Params& p, const Sequence& sequence, int begin, int end, int size,
                       Run run, Keep keep) {
  const int checkpoints = keeping ? p.checkpoints : 0;
  int position = begin;
  do {
    const int stop = next_stop<keeping>(p, sequence, position, end);
    for (; position < stop; position += size)
      run(sequence.first + position, lesser(size, stop - position));
    position = stop;

    // The final state is the last turn of this loop, so that a kernel has one copy of `keep`.
    for (int i = 0; keeping && i <= checkpoints; ++i) {
      char* state = stop == sequence.length ? sequence.final : nullptr;
      if (i < checkpoints) {
        const i64 slot =
            live_slot(p.checkpoint_slots(sequence.index, i), p.checkpoint.slots, p.pad_slot_id);
        const bool due = checkpoint_offset(p, sequence, i) == stop && slot != no_slot;
        state = due ? p.checkpoint.view.at(slot) : nullptr;
      }
      if (state != nullptr) keep(state, i < checkpoints ? p.checkpoint : p.final);
    }
  } while (position < end);
}

/// Calls `zero(packed position)` for each row that falls to sequence `index` to zero: its own if it
/// is a pad, and its share of those that no sequence owns.
template <class Zero>
PLAIT_INLINE void for_dead_rows(const Params& p, int index, Zero zero) {
  if (index < p.packing.sequences) {
    const Sequence sequence = sequence_of(p, index);
    for (int t = 0; !sequence.live && t < sequence.length; ++t) zero(sequence.first + t);
  }
  p.packing.for_unowned(index, zero);
}

}  // namespace plait::prefill
