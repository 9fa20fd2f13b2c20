// Upkeep of state pools. docs/states.md gives the details.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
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

struct CopyStatesArgs {
  std::span<const Tensor> pools{};       ///< each [slots, ...]
  Tensor src_indices;                    ///< [requests] or [requests, columns]
  Tensor dst_indices;                    ///< [requests]
  std::span<const Tensor> conv_pools{};  ///< each [slots, ..., window]
  std::span<const Tensor> sources{};     ///< none, or for each of `pools` the one to read instead
  std::optional<Tensor> num_accepted_tokens{};  ///< [requests]
  std::int64_t pad_slot_id = -1;
};

/// Copies each request's source slot to its destination in every pool, in one launch.
void copy_states(const CopyStatesArgs& args, Stream stream = nullptr);

Plan explain(const CopyStatesArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CopyStatesArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
