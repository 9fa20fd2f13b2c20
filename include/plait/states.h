// Upkeep of state pools. docs/states.md gives the details.
#pragma once

#include <array>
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
  std::optional<Tensor> log{};          ///< of ssm_states
  std::optional<Tensor> state_scale{};  ///< likewise
};

/// Zeroes the pools' slots of each request that has no initial state, in one launch.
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
  std::span<const Tensor> logs{};        ///< each of one of `pools`
  std::optional<Tensor> num_accepted_tokens{};     ///< [requests]
  std::optional<Tensor> accepted_token_indices{};  ///< [requests, T]
  std::optional<std::int64_t> conv_history{};      ///< goes with those and conv_pools
  std::int64_t pad_slot_id = -1;
};

/// Copies each request's source slot to its destination in every pool, in one launch.
void copy_states(const CopyStatesArgs& args, Stream stream = nullptr);

Plan explain(const CopyStatesArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CopyStatesArgs& args,
                                    const std::optional<Target>& target = {});

/// The sizes of a state and of its step's inputs. For the delta rule, head_dim is V, dstate is K,
/// and groups are key heads.
struct LogSizes {
  std::string_view recurrence;  ///< "mamba2", "delta_rule" or "kda"
  std::int64_t heads, head_dim, dstate, groups;
  std::int64_t element_bytes = 2;  ///< of the inputs
  std::int64_t length = 8;         ///< the most tokens that it holds
};

/// The shape of one slot's log, whose dtype is the inputs'. A log of zeros is empty.
std::array<std::int64_t, 3> log_shape(const LogSizes& sizes);

struct FlushArgs {
  Tensor state;  ///< [slots, heads, head_dim, dstate]
  Tensor log;
  Tensor state_batch_indices;  ///< [requests]
  std::int64_t pad_slot_id = -1;
  std::optional<Tensor> num_accepted_tokens{};     ///< [requests]
  std::optional<Tensor> accepted_token_indices{};  ///< [requests, T]
  std::optional<Tensor> state_scale{};
  std::optional<Tensor> rand_seed{};
  std::int64_t philox_rounds = 10;
};

/// Folds those slots' logs into their states, which are then ordinary ones, and empties the logs.
void flush(const FlushArgs& args, Stream stream = nullptr);

Plan explain(const FlushArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const FlushArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
