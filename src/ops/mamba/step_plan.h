// The tiling with direct loads that suits Mamba's recurrence.
#pragma once

#include "ops/common/step/plan.h"
#include "ops/mamba/step_params.h"

namespace plait::ssu {

inline step::Appetite appetite_of(Config c, step::Load load) {
  using step::Load;
  if (c.log > 0) return log_appetite(c, load);
  c.lanes = step::usual_lanes(c);
  const bool plain_step = c.tokens == 1 && c.tied && c.rounds_plainly();
  int chunks = size_of(c.state);  // 16 elements
  if (plain_step && load == Load::moderate) chunks = 4;
  if (plain_step && load == Load::one_wave) chunks = 8;
  int warps = 4;
  if (plain_step && load >= Load::large && chunks < 4) {
    // Thin threads stream best, if their addresses are cheap.
    if (step::addresses_are_cheap(c)) {
      warps = 8;
    } else {
      chunks = 4;
    }
  }
  const bool lean = c.tied && !c.tree && c.alignment == 16 && c.chunks_per_lane() <= 4;
  return {.lanes = c.lanes,
          .chunks = chunks,
          .warps = warps,
          .most_chunks = plain_step ? 8 : 2 * size_of(c.state),
          .operands_first = false,
          .last_to_release_late = step::usual_late_release(c),
          .registers = lean ? 64 : 128};
}

}  // namespace plait::ssu
