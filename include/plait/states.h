// Upkeep of state pools. docs/reset_states.md gives the details.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

struct ResetStatesArgs {
  std::optional<Tensor> ssm_states{};   ///< [slots, ...]
  std::optional<Tensor> conv_states{};  ///< [slots, ...]
  Tensor state_indices;                 ///< [requests]
  Tensor has_initial_states;            ///< [requests]
  std::int64_t pad_slot_id = -1;
};

/// Zeroes both pools' slots of each request that has no initial state, in one launch.
void reset_states(const ResetStatesArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const ResetStatesArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need, and returns their names.
std::vector<std::string> precompile(const ResetStatesArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
