#include "core/checks.h"
#include "ops/states/layout.h"
#include "ops/states/reset_states/operation.h"

namespace plait::reset {

Problem Op::check(const Args& a) {
  if (!a.ssm_states && !a.conv_states) {
    fail<ValueError>("ssm_states and conv_states are both absent; expected at least one pool");
  }
  require_companion(a.log ? "log" : "state_scale", a.log || a.state_scale, "ssm_states",
                    a.ssm_states.has_value());
  Checker checker;
  Params p{};
  std::optional<Tensor> cursors;
  if (a.log) cursors = states::split_log("log", *a.log)[0];
  const std::array<const std::optional<Tensor>*, 4> pools{&a.ssm_states, &a.conv_states,
                                                          &a.state_scale, &cursors};
  for (std::size_t i = 0; i < pools.size(); ++i) {
    const std::optional<Tensor>& pool = *pools[i];
    if (!pool) continue;
    require_rank(pool_names[i], *pool, 2, Tensor::max_rank, "[slots, ...] with 2 to 6 axes");
    checker.add(pool_names[i], *pool, true);
    p.pools[i] = states::flatten(*pool, *pool)[0];
  }

  require_rank("state_indices", a.state_indices, 1, 1, "[requests]");
  const Axis requests{"requests", a.state_indices.shape[0]};
  require_size("state_indices", "length", requests.size, 0, max_batch);
  p.slots = checker.indices("state_indices", a.state_indices, requests);
  p.has_initial_state = checker.flags("has_initial_states", a.has_initial_states, requests);
  p.pad_slot_id = a.pad_slot_id;
  p.requests = static_cast<int>(requests.size);
  p.dependent = a.enable_pdl;
  return {checker.device(), p};
}

}  // namespace plait::reset

namespace plait {
PLAIT_DEFINE_OPERATION(reset_states, reset::Op)
}
