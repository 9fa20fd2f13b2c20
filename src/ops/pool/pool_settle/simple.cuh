// state = state and the log's entries;  conv_state = the ring's past inputs;  log = empty
//
// A block owns one head of one layer of one request, and a warp a row at a time (ops/pool/slot.h).
#pragma once

#include "ops/pool/pool_settle/settle.h"

namespace plait::pool::settle {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  run_verb(p, [&](int request, int layer, int head) {
    settle_head(p, request, layer, head, shared<Scratch>());
  });
}

}  // namespace plait::pool::settle
