// What host and device share.
#pragma once

#include "ops/pool/verb_params.h"

namespace plait::pool::settle {

using Config = Upkeep;

struct Params : Requests {
  Format from, to;
  Indices destinations;
  bool in_place;
};
static_assert(sizeof(Params) <= 4096);

PLAIT_INLINE void settle_head(const Params& p, int request, int layer, int head, Scratch& scratch) {
  const i64 from = p.from.slot(p.slots, request);
  const i64 to = p.to.slot(p.destinations, request);
  if (from == no_slot || to == no_slot) return;
  const Head result(p.to, p.memory[p.in_place ? layer : p.layers + layer], to, head);
  Head(p.from, p.memory[layer], from, head).settle_into(result, result, scratch);
}

}  // namespace plait::pool::settle
