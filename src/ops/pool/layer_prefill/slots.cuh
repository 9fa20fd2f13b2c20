// Settles the slots before a prefill's scan, or after it stores its fp32 states in their format.
//
// A block owns one head of one sequence or checkpoint, and a warp a row at a time.
#pragma once

#include "ops/pool/layer_prefill/params.h"

namespace plait::pool::prefill::slots {

using Params = Slots;

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  wait_for_previous_kernel();
  if (grid_item() < p.items())
    prepare_head(p, grid_item(), static_cast<int>(grid_across()), shared<Scratch>());
}

}  // namespace plait::pool::prefill::slots
