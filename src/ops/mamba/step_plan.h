// The tiling with direct loads that suits Mamba's recurrence.
#pragma once

#include "ops/common/step/plan.h"
#include "ops/mamba/step_params.h"

namespace plait::ssu {

inline step::TilingHints tiling_hints(Config c, step::Footprint footprint) {
  using step::Footprint;
  if (c.log > 0) return log_tiling_hints(c, footprint);
  c.lanes = step::usual_lanes(c);
  const bool plain_step = c.tokens == 1 && c.tied && c.rounds_plainly();
  int chunks = size_of(c.state);  // 16 elements
  if (plain_step && footprint == Footprint::moderate) chunks = 4;
  if (plain_step && footprint == Footprint::one_wave) chunks = 8;
  int warps = 4;
  if (plain_step && footprint >= Footprint::large && chunks < 4) {
    // Threads with few chunks stream best, if their addresses are cheap.
    if (step::addresses_are_cheap(c)) {
      warps = 8;
    } else {
      chunks = 4;
    }
  }
  const bool few_registers = c.tied && !c.tree && c.alignment == 16 && c.chunks_per_lane() <= 4;
  return {.lanes = c.lanes,
          .chunks = chunks,
          .warps = warps,
          .most_chunks = plain_step ? 8 : 2 * size_of(c.state),
          .operands_first = false,
          .release_late_up_to = step::usual_late_release(c),
          .registers = few_registers ? 64 : 128};
}

}  // namespace plait::ssu
