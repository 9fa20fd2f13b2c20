// Which slot a sequence reads, which tokens it has, and where its states go. Every algorithm and
// the CPU use these; in a kernel `c` is a constant, and the branches on it fold away.
//
// Everything read here comes from the device and cannot be refused, so it is clamped or skipped.
// Reading an index is apart from using it, so that a kernel can issue other loads in between.
#pragma once

#include "ops/common/step/params.h"

namespace plait::step {

PLAIT_INLINE Indices::Raw read_source(Protocol c, const Routing& p, int sequence) {
  if (!c.indexed) return {};
  i64 column = 0;
  if (c.accepted && c.log == 0) {
    const i64 count = c.path ? bit_width(accepted_drafts(true, p.accepted, p.path, sequence))
                             : p.accepted(sequence);
    column = clamped<i64>(count, 1, p.source_columns) - 1;
  }
  return p.source.read(sequence, static_cast<int>(column));
}

/// A source that is no slot, but a state of zeros whose results are not kept.
inline constexpr i64 zero_state = -2;

PLAIT_INLINE bool starts_from_zero(Protocol c, i64 source) {
  return c.zero_pads && source == zero_state;
}

PLAIT_INLINE i64 source_slot(Protocol c, const Routing& p, int sequence, Indices::Raw source) {
  if (c.zero_pads && p.source.value(source) == p.pad_slot_id) return zero_state;
  return c.indexed ? live_slot(p.source.value(source), p.slots, p.pad_slot_id) : sequence;
}

struct Tokens {
  i64 first;
  int count;
  i64 end;  ///< Past `first + count` if the sequence is longer than the limit.
};

PLAIT_INLINE Tokens tokens_of(Protocol c, const Routing& p, int sequence) {
  if (!c.ragged) return c.tokens == 1 ? Tokens{0, 1, 1} : Tokens{0, p.tokens, p.tokens};
  const auto [first, end] = p.packing.span(sequence);
  return {first, static_cast<int>(lesser<i64>(end - first, p.tokens)), end};
}

struct TokenIndices {
  Indices::Raw destination, snapshot_row, parent;
};

PLAIT_INLINE TokenIndices read_token_indices(Protocol c, const Routing& p, int sequence,
                                             int token) {
  TokenIndices indices{};
  const int column = c.tokens == 1 ? 0 : lesser(token, p.destination_columns - 1);
  if (c.redirected) indices.destination = p.destination.read(sequence, column);
  if (c.snapshots && p.snapshot_rows.view.data != nullptr) {
    indices.snapshot_row = p.snapshot_rows.read(sequence);
  }
  if (c.tree && token > 0) indices.parent = p.parents.read(sequence, token);
  return indices;
}

/// The token whose state `token` continues; -1 for the source slot's.
PLAIT_INLINE int parent_of(Protocol c, const Routing& p, Indices::Raw parent, int token) {
  return c.tree ? static_cast<int>(clamped<i64>(p.parents.value(parent), -1, token - 1))
                : token - 1;
}

/// The slot that `destination` names, or `source` if there is no table; `no_slot` to write none.
PLAIT_INLINE i64 destination_slot(Protocol c, const Routing& p, Indices::Raw destination,
                                  i64 source) {
  const i64 slot =
      c.redirected ? live_slot(p.destination.value(destination), p.slots, p.pad_slot_id) : source;
  return p.update_state ? slot : no_slot;
}

/// The sequence's row of the snapshots, or `no_slot`.
PLAIT_INLINE i64 snapshot_row(const Routing& p, Indices::Raw given, i64 source) {
  const i64 slot = p.snapshot_rows.view.data != nullptr ? p.snapshot_rows.value(given) : source;
  return live_slot(slot, p.snapshot_capacity, no_slot);
}

struct Route {
  char* slot;      ///< Receives the state after this token, unless null.
  char* snapshot;  ///< Likewise.
  int parent;
  char *slot_scales, *snapshot_scales;
};

/// Token 0 of an empty sequence has a route too: the state passes through to its destination.
PLAIT_INLINE Route route_of(Protocol c, const Params& p, const TokenIndices& indices, i64 source,
                            int token, int count) {
  if (starts_from_zero(c, source))
    return {nullptr, nullptr, parent_of(c, p, indices.parent, token), nullptr, nullptr};
  const bool every_token = c.redirected && p.destination_columns > 1;
  const bool stored = every_token ? token < count : token == greater(count, 1) - 1;
  const i64 slot = destination_slot(c, p, indices.destination, source);
  Route route{stored && slot != no_slot ? p.state.at(slot) : nullptr, nullptr,
              parent_of(c, p, indices.parent, token), c.scaled ? p.scales.at(slot) : nullptr,
              nullptr};
  if (c.snapshots && token < count) {
    const i64 row = snapshot_row(p, indices.snapshot_row, source);
    if (row != no_slot) route.snapshot = p.snapshots.at(row, token);
    if (c.scaled) route.snapshot_scales = p.snapshot_scales.at(row, token);
  }
  return route;
}

/// Bit t is set if token t is an ancestor of `token`.
PLAIT_INLINE u32 ancestors_of(const Route* routes, int token) {
  u32 mask = 0;
  for (int t = routes[token].parent; t >= 0; t = routes[t].parent) mask |= 1U << t;
  return mask;
}

}  // namespace plait::step
