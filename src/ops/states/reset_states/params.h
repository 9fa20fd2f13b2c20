// What host and device share.
#pragma once

#include "ops/states/pool.h"

namespace plait::reset {

using states::Config;
using states::Pool;

struct Params {
  Pool pools[4];
  Indices slots, has_initial_state;
  i64 pad_slot_id;
  int requests;
  bool dependent;
};

PLAIT_INLINE i64 slot_to_zero(const Params& p, const Pool& pool, i64 request) {
  const i64 slot = live_slot(p.slots(request), pool.slots, p.pad_slot_id);
  return p.has_initial_state.flag(request) ? no_slot : slot;
}

}  // namespace plait::reset
