// Which tokens and slots a call's sequences have. docs/sequences.md gives the rules.
#pragma once

#include <cstdint>
#include <optional>

#include "plait/tensor.h"

namespace plait {

/// For every decode step.
struct StepOptions {
  std::optional<Tensor> state_batch_indices{};      ///< [batch] or [batch, columns]
  std::optional<Tensor> dst_state_batch_indices{};  ///< [batch] or [batch, columns]
  std::int64_t pad_slot_id = -1;
  bool disable_state_update = false;
  std::optional<Tensor> cu_seqlens{};                  ///< [batch + 1]
  std::optional<Tensor> num_accepted_tokens{};         ///< [batch]
  std::optional<Tensor> accepted_token_indices{};      ///< [batch, T]
  std::optional<Tensor> intermediate_states_buffer{};  ///< [rows, steps], then one state's axes
  std::optional<Tensor> intermediate_state_indices{};  ///< [batch]
  std::int64_t cache_steps = 0;
  std::optional<Tensor> retrieve_parent_token{};  ///< [batch, T]
  bool enable_pdl = false;
  bool early_state_load = false;
};

/// How a recurrent step keeps its states. docs/deferred_writes.md and docs/small_states.md give the
/// rules.
struct StateStorage {
  std::optional<Tensor> log{};          ///< [slots], then `log_shape`, in the inputs' dtype
  std::optional<Tensor> state_scale{};  ///< [slots, heads, head_dim], for int16 and int8 states
  std::optional<Tensor> intermediate_state_scales{};  ///< [rows, steps, heads, head_dim]
  std::optional<Tensor> rand_seed{};                  ///< one int64
  std::int64_t philox_rounds = 10;
};

/// For every prefill. With indices, the state tensors are pools; without, sequence i has row i of
/// each.
struct PrefillOptions {
  std::optional<Tensor> query_start_loc{};          ///< [sequences + 1]
  std::optional<Tensor> initial_states{};           ///< [slots], then one state's axes
  std::optional<Tensor> has_initial_state{};        ///< [sequences]
  std::optional<Tensor> final_states{};             ///< like initial_states, and may be it
  std::optional<Tensor> state_batch_indices{};      ///< [sequences]
  std::optional<Tensor> dst_state_batch_indices{};  ///< [sequences]
  std::int64_t pad_slot_id = -1;
  std::optional<Tensor> checkpoint_offsets{};  ///< [sequences] or [sequences, checkpoints]
  std::optional<Tensor> checkpoint_indices{};  ///< like checkpoint_offsets
  std::optional<Tensor> checkpoint_states{};   ///< a pool; by default final_states
};

}  // namespace plait
