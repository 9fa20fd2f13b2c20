// The tiling that suits the delta rule.
#pragma once

#include "ops/common/step/plan.h"
#include "ops/delta/step_params.h"

namespace plait::delta_step {

inline step::TilingHints tiling_hints(Config c, step::Footprint footprint) {
  using step::Footprint;
  if (c.log > 0) return log_tiling_hints(c, footprint);
  // A lane keeps its part of the state, of k and of q in fp32 all at once.
  c.lanes = step::usual_lanes(c);
  const int lane_elements = c.transposed ? 8 : 24;
  if (c.chunks_per_lane() * c.chunk() > lane_elements) {
    c.lanes = lesser(ceil_pow2(ceil_div(c.dstate, 8)), 32);
  }
  const bool streams = c.tokens == 1 && c.rounds_plainly() && footprint >= Footprint::one_wave;
  const bool wide = c.state == DType::float32;
  const bool few_registers =
      !c.transposed && !c.tree && c.alignment == 16 && c.chunks_per_lane() * c.chunk() <= 8;
  const int registers = c.transposed && !wide ? 192 : 128;
  return {.lanes = c.lanes,
          .chunks = streams ? 4 : size_of(c.state),
          .warps = streams && wide ? 8 : 4,
          .most_chunks = 2 * size_of(c.state),
          .operands_first = streams,
          .release_late_up_to = step::usual_late_release(c),
          .registers = few_registers ? 64 : registers};
}

}  // namespace plait::delta_step
