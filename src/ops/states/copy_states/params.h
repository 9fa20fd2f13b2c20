// What host and device share.
#pragma once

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
};

struct Params {
  Copy copies[max_pools];
  int count;
  Indices sources, destinations, accepted;
  int columns, requests;
  i64 pad_slot_id;
};
static_assert(sizeof(Params) <= 4096);

/// A request's work in one pool. It has no steps if either slot is dead.
struct Move {
  i64 to, from;
  i64 steps, shift_bytes;
};

PLAIT_INLINE Move move_of(const Params& p, const Copy& copy, int request) {
  const i64 accepted = p.accepted.view.data != nullptr ? p.accepted(request) : 1;
  const i64 column = copy.conv ? 0 : clamped<i64>(accepted, 1, p.columns) - 1;
  const i64 shift = greater<i64>(lesser(accepted, copy.steps), 1) - 1;
  const i64 from =
      live_slot(p.sources(request, static_cast<int>(column)), copy.from.slots, p.pad_slot_id);
  const i64 to = live_slot(p.destinations(request), copy.to.slots, p.pad_slot_id);
  return {to, from, from == no_slot || to == no_slot ? 0 : copy.steps - shift,
          shift * copy.step_stride};
}

}  // namespace plait::copy
