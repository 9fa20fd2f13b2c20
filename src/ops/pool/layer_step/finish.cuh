// The gate and the norm as a launch of their own, where a norm group spans too many of the step's
// blocks (logged.cuh). A block owns one group of one token, and works in place.
#pragma once

#include "ops/norm/team.cuh"
#include "ops/pool/layer_step/params.h"

namespace plait::pool::step {

template <Config c>
PLAIT_INLINE void finish(const Params& p) {
  const int sequence = grid_item();
  if (p.dependent) release_next_kernel();
  wait_for_previous_kernel();
  if (sequence >= p.packing.sequences || slot_of(p, sequence) == no_slot) return;
  const auto [first, end] = p.packing.span(sequence);
  const i64 token = first + grid_across() % p.most;
  if (token >= end) return;

  const auto group = static_cast<int>(grid_across() / p.most);
  char* y = p.out.at(sequence, token) + i64{group} * c.norm.size * size_of(c.input);
  norm::Team<c.norm> team(true);
  team.fetch_x(y);
  team.fetch_factors(gate_at(c, p, sequence, token, group * c.norm.size), p.weights.norm.at(group));
  team.take();
  team.finish(y, p.weights.eps, &shared<float>());
}

}  // namespace plait::pool::step
