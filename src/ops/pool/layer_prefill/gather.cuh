// Puts an interleaved projection's parts side by side. Bound by memory. A block owns a token.
#pragma once

#include "ops/pool/layer_prefill/params.h"

namespace plait::pool::prefill::gather {

using Params = Gather;

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  wait_for_previous_kernel();
  gather_token(p, static_cast<int>(grid_across()));
}

}  // namespace plait::pool::prefill::gather
