// The Mamba family. Each operation's page in docs/ gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

/// `...` stands for [batch], for [batch, T], or with `cu_seqlens` for [tokens].
/// With a state of rank 3, no tensor has a heads or a groups axis.
struct SelectiveStateUpdateArgs {
  Tensor state;                     ///< [slots, heads, head_dim, dstate], updated in place
  Tensor x;                         ///< [..., heads, head_dim]
  Tensor dt;                        ///< [..., heads, head_dim]
  Tensor A;                         ///< [heads, head_dim, dstate]
  Tensor B;                         ///< [..., groups, dstate]
  Tensor C;                         ///< [..., groups, dstate]
  std::optional<Tensor> D{};        ///< [heads, head_dim]
  std::optional<Tensor> z{};        ///< like x
  std::optional<Tensor> dt_bias{};  ///< [heads, head_dim]
  bool dt_softplus = false;
  std::optional<std::pair<double, double>> dt_limit{};
  std::optional<Tensor> state_batch_indices{};      ///< [batch] or [batch, columns]
  std::optional<Tensor> dst_state_batch_indices{};  ///< [batch] or [batch, columns]
  std::int64_t pad_slot_id = -1;
  Tensor out;  ///< like x, and may be x
  bool disable_state_update = false;
  std::optional<Tensor> cu_seqlens{};                  ///< [batch + 1]
  std::optional<Tensor> num_accepted_tokens{};         ///< [batch]
  std::optional<Tensor> intermediate_states_buffer{};  ///< [rows, steps, heads, head_dim, dstate]
  std::optional<Tensor> intermediate_state_indices{};  ///< [batch]
  std::int64_t cache_steps = 0;
  std::optional<Tensor> retrieve_parent_token{};  ///< [batch, T]
  std::string_view algorithm = "auto";
  bool enable_pdl = false;
  bool early_state_load = false;
};

/// One decode step, or up to 16 draft tokens per sequence. Asynchronous on a GPU.
void selective_state_update(const SelectiveStateUpdateArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const SelectiveStateUpdateArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any batch size, number of tokens
/// and alignment, and returns their names.
std::vector<std::string> precompile(const SelectiveStateUpdateArgs& args,
                                    const std::optional<Target>& target = {});

/// With indices, the state tensors are pools; without, sequence i has row i of each.
struct SsdPrefillArgs {
  Tensor x;                         ///< [tokens, heads, head_dim]
  Tensor dt;                        ///< [tokens, heads]
  Tensor A;                         ///< [heads]
  Tensor B;                         ///< [tokens, groups, dstate]
  Tensor C;                         ///< [tokens, groups, dstate]
  std::optional<Tensor> D{};        ///< [heads] or [heads, head_dim]
  std::optional<Tensor> z{};        ///< like x
  std::optional<Tensor> dt_bias{};  ///< [heads]
  bool dt_softplus = false;
  std::optional<std::pair<double, double>> dt_limit{};
  std::optional<Tensor> query_start_loc{};          ///< [sequences + 1]
  std::optional<Tensor> initial_states{};           ///< [slots, heads, head_dim, dstate]
  std::optional<Tensor> has_initial_state{};        ///< [sequences]
  std::optional<Tensor> final_states{};             ///< like initial_states, and may be it
  std::optional<Tensor> state_batch_indices{};      ///< [sequences]
  std::optional<Tensor> dst_state_batch_indices{};  ///< [sequences]
  std::int64_t pad_slot_id = -1;
  std::optional<Tensor> checkpoint_offsets{};  ///< [sequences] or [sequences, checkpoints]
  std::optional<Tensor> checkpoint_indices{};  ///< like checkpoint_offsets
  std::optional<Tensor> checkpoint_states{};   ///< a pool; by default final_states
  Tensor out;                                  ///< like x, and may be x
  std::optional<Tensor> workspace{};           ///< uint8 [at least the plan's workspace_bytes]
  std::string_view algorithm = "auto";
};

/// The Mamba-2 recurrence over packed sequences. Asynchronous on a GPU.
void ssd_prefill(const SsdPrefillArgs& args, Stream stream = nullptr);

/// As for the decode step. `args.workspace` may be absent.
Plan explain(const SsdPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SsdPrefillArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
