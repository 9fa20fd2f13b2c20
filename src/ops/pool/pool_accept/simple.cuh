// Bound by latency. A block owns one group of one layer of one request (accept.h).
#pragma once

#include "ops/pool/pool_accept/accept.h"

namespace plait::pool::accept {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  run_verb(p,
           [&](int request, int layer, int group) { accept_in_group(p, request, layer, group); });
}

}  // namespace plait::pool::accept
