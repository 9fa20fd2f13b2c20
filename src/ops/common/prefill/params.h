// What host and device share for every prefill. Each operation's Params extend these.
#pragma once

#include "core/packing.h"

namespace plait::prefill {

/// On tensor cores, tokens go in chunks of this many.
inline constexpr int chunk_tokens = 64;

/// The weight of each segment of a cut sequence but the first.
inline constexpr int segment_weight = 32;

struct Pool {
  View<4> view;  ///< The slot, then a state's axes; null if absent.
  i64 slots;
};

struct Params {
  Packing packing;
  /// A sequence of more than `span` tokens is cut into segments. Each multiple of it in the packed
  /// tokens gives the sequence there a segment slot: a row of the grid, and a place in the
  /// workspace.
  int span, segment_slots;
  int first_weight;  ///< A segment's share of its sequence goes by its weight.
  /// The rows of the grid that this launch leaves out, and whether it is for first segments only.
  int skipped_items;
  bool first_segments_only;
  bool dependent;    ///< enable_pdl
  bool waits_first;  ///< This launch is the call's first, and depends on the kernel before it.
  int checkpoints;   ///< For each sequence.
  Indices source, destination, has_initial_state;
  i64 source_slots, pad_slot_id;
  Pool initial, final, checkpoint;
  Indices checkpoint_offsets, checkpoint_slots;
};

}  // namespace plait::prefill
