// What host and device share.
#pragma once

#include "core/drafts.h"
#include "ops/common/step/log.h"
#include "ops/states/pool.h"

namespace plait::copy {

using states::Config;
using states::Pool;

/// It keeps a kernel's parameters within the 4 KiB that every driver takes.
inline constexpr int max_pools = 12;

/// A conv pool's slot is a window of `steps`, and its Pool has the other axes. Other pools have one
/// step.
struct Copy {
  Pool to, from;
  i64 steps, step_stride;
  bool conv;
  int log_length;  ///< If the pool is a log's cursors; otherwise 0.
};

struct Params {
  Copy copies[max_pools];
  int count;
  Indices sources, destinations, accepted;
  Path path;
  int columns, requests, history;
  bool dependent;
  i64 pad_slot_id;
};
static_assert(sizeof(Params) <= 4096);

/// A request's work in one pool. It has no steps if either slot is dead.
struct Move {
  i64 to, from;
  i64 steps, shift;
  u32 drafts;  ///< The accepted ones, or 0 if the call does not say.
};

PLAIT_INLINE bool gathers(const Params& p, const Copy& copy) {
  return copy.conv && p.path.columns > 0;
}

PLAIT_INLINE Move move_of(const Params& p, const Copy& copy, int request) {
  const bool counted = p.accepted.view.data != nullptr;
  const bool by_path = p.path.columns > 0;
  u32 drafts = counted ? accepted_drafts(by_path, p.accepted, p.path, request) : 0;
  const i64 given = counted ? p.accepted(request) : 1;
  const i64 accepted = by_path ? bit_width(drafts) : given;
  const i64 column = copy.conv ? 0 : clamped<i64>(accepted, 1, p.columns) - 1;
  const i64 shift = greater<i64>(lesser(accepted, copy.steps), 1) - 1;
  const i64 from =
      live_slot(p.sources(request, static_cast<int>(column)), copy.from.slots, p.pad_slot_id);
  const i64 to = live_slot(p.destinations(request), copy.to.slots, p.pad_slot_id);
  i64 steps = copy.steps - shift;
  if (gathers(p, copy)) {
    steps = p.history;
    drafts = greater(drafts & ((1U << lesser<i64>(copy.steps - p.history + 1, 16)) - 1), 1U);
  }
  const bool stays =
      from == to && copy.from.data == copy.to.data && !copy.conv && copy.log_length == 0;
  return {to, from, from == no_slot || to == no_slot || stays ? 0 : steps, shift, drafts};
}

/// The bytes from a source's start to what becomes the destination's `step`.
PLAIT_INLINE i64 source_offset(const Params& p, const Copy& copy, const Move& move, i64 step) {
  return copy.step_stride * (gathers(p, copy)
                                 ? window_column(move.drafts, p.history, static_cast<int>(step))
                                 : step + move.shift);
}

/// A cursor as it is copied. If the call says which drafts were accepted, it has no others.
PLAIT_INLINE u32 copied_cursor(const Copy& copy, const Move& move, u32 word) {
  return move.drafts == 0 ? word : step::Cursor::of(word, copy.log_length, move.drafts).word();
}

}  // namespace plait::copy
