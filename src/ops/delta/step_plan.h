// The tiling that suits the delta rule.
#pragma once

#include "ops/delta/step_params.h"
#include "ops/step/plan.h"

namespace plait::delta_step {

inline step::Appetite appetite_of(Config c, step::Load load) {
  using step::Load;
  // A lane keeps its part of the state, of k and of q in fp32 all at once.
  c.lanes = step::usual_lanes(c);
  const int lane_elements = c.transposed ? 8 : 24;
  if (c.chunks_per_lane() * c.chunk() > lane_elements) {
    c.lanes = lesser(ceil_pow2(ceil_div(c.dstate, 8)), 32);
  }
  const int thin = size_of(c.state);  // 16 elements
  const bool fat = c.tokens == 1 && load >= Load::moderate;
  const bool lean =
      !c.transposed && !c.tree && c.alignment == 16 && c.chunks_per_lane() * c.chunk() <= 8;
  const bool huge = c.transposed && c.state != DType::float32;
  return {.lanes = c.lanes,
          .chunks = fat ? 2 * thin : thin,
          .warps = 4,
          .most_chunks = 2 * thin,
          .registers = lean ? 64 : (huge ? 192 : 128)};
}

}  // namespace plait::delta_step
