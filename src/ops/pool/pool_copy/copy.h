// What host and device share. A clear is a copy from nowhere, since zeros are an empty slot.
#pragma once

#include "ops/pool/verb_params.h"
#include "ops/states/pool.h"

namespace plait::pool::copy {

using Config = Upkeep;

struct Params : Requests {
  states::Pool parts[4];  ///< As Memory orders them. Their `data` counts from a layer's own.
  Indices destinations;
  i64 pool_slots, pad_slot_id;
  int blocks;
  bool clears;
};
static_assert(sizeof(Params) <= 4096);

/// Calls `move(pool, to, from)` for each part of the request's slot in a layer.
template <class Move>
PLAIT_INLINE void for_parts(const Params& p, int request, int layer, Move move) {
  const i64 from = live_slot(p.slots(request), p.pool_slots, p.pad_slot_id);
  const i64 to = live_slot(p.destinations(request), p.pool_slots, p.pad_slot_id);
  if (from == no_slot || to == no_slot || (from == to && !p.clears)) return;
  const auto& [state, window, log, scales] = p.memory[layer];
  char* const firsts[] = {state, window, log, scales};
#if defined(__CUDACC_RTC__)
#pragma unroll 1  // Four copies of `move` take seconds to compile.
#endif
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](i64 slot, i64 unit) {
      return firsts[i] + reinterpret_cast<i64>(p.parts[i].at(slot, unit));
    };
    move(
        p.parts[i], [&](i64 unit) { return at(to, unit); },
        [&](i64 unit) { return at(from, unit); });
  }
}

}  // namespace plait::pool::copy
