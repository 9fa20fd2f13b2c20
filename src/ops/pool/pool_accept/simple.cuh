// Bound by latency. A block owns one layer of one request, or for a tree one group (accept.h).
#pragma once

#include "ops/pool/pool_accept/accept.h"

namespace plait::pool::accept {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  run_verb(p,
           [&](int request, int layer, int block) { accept_in_groups(p, request, layer, block); });
}

}  // namespace plait::pool::accept
