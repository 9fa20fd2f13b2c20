// Zeroes the output rows of pads, and those that no sequence owns. A row of blocks owns a
// sequence.
#pragma once

#include "ops/pool/layer_prefill/params.h"

namespace plait::pool::prefill::pads {

using Params = Pads;

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  wait_for_previous_kernel();
  if (grid_item() < p.packing.sequences_to_visit())
    zero_pads(p, grid_item(), static_cast<int>(grid_across()), static_cast<int>(gridDim.x));
}

}  // namespace plait::pool::prefill::pads
