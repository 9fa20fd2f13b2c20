// y = weight * x / sqrt(mean(x^2) + eps) for each group, gated before or after (ops/norm/rule.h).
//
// Bound by memory: x and z are read once, and stay in registers until y is written. A team of lanes
// owns a group. A team of more than a warp is a whole block.
#pragma once

#include "ops/norm/gated_rms_norm/params.h"
#include "ops/norm/team.cuh"

namespace plait::norm {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  const int index =
      static_cast<int>(grid_across() * (c.threads() / c.lanes) + threadIdx.x / c.lanes);
  const auto [outer, inner, channel] = group_at(c, p, index);
  Team<c> team(index < p.groups);
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();

  team.fetch_x(p.x.at(outer, inner, channel));
  team.fetch_factors(p.z.at(outer, inner, channel), p.weight.at(channel));
  issue_loads_now();
  team.take();
  team.finish(p.out.at(outer, inner, channel), p.eps, &shared<float>());
}

}  // namespace plait::norm
