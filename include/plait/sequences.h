// Written by `python -m api` from api/operations. Edit those, not this.
//
// Which tokens and slots a call's sequences have. docs/sequences.md gives the rules.
#pragma once

#include <cstdint>
#include <optional>

#include "plait/tensor.h"

namespace plait {

/// For every decode step.
struct StepOptions {
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  std::optional<Tensor> state_batch_indices{};
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  std::optional<Tensor> dst_state_batch_indices{};
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped.
  std::int64_t pad_slot_id = -1;
  /// Writes no slot.
  bool disable_state_update = false;
  /// `[batch + 1]` offsets of packed sequences.
  std::optional<Tensor> cu_seqlens{};
  /// `[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps that many of
  /// the last step's tokens, even if this step has none.
  std::optional<Tensor> num_accepted_tokens{};
  /// `[batch, T]`; after a tree, which tokens were accepted.
  std::optional<Tensor> accepted_token_indices{};
  /// `[rows, steps]`, then one state's axes; receives the state after each token.
  std::optional<Tensor> intermediate_states_buffer{};
  /// `[batch]` rows of that buffer. By default, the slots read.
  std::optional<Tensor> intermediate_state_indices{};
  /// The most tokens that a sequence has, or 0 if not known.
  std::int64_t cache_steps = 0;
  /// `[batch, T]`; the earlier token whose state each token continues.
  std::optional<Tensor> retrieve_parent_token{};
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  bool early_state_load = false;
};

/// How a recurrent step keeps its states. docs/deferred_writes.md and docs/small_states.md give the
/// rules.
struct StateStorage {
  /// `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and `state` is
  /// written only when it is full. Calls that are not given it cannot know: `flush` before one
  /// reads the slot, and `reset_states` with it before one replaces it.
  std::optional<Tensor> log{};
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
  std::optional<Tensor> state_scale{};
  /// The same for `intermediate_states_buffer`.
  std::optional<Tensor> intermediate_state_scales{};
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  std::optional<Tensor> rand_seed{};
  /// Of the generator for that.
  std::int64_t philox_rounds = 10;
};

/// For every prefill. With indices, the state tensors are pools; without, sequence i has row i of
/// each.
struct PrefillOptions {
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  std::optional<Tensor> query_start_loc{};
  /// `[sequences or slots]`, then one state's axes. By default zero.
  std::optional<Tensor> initial_states{};
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  std::optional<Tensor> has_initial_state{};
  /// Shaped like `initial_states`, and may be it. If its steps have a log, empty that first: with
  /// `flush`, or for a new request with `reset_states`.
  std::optional<Tensor> final_states{};
  /// `[sequences]` slots of both. By default sequence i has row i.
  std::optional<Tensor> state_batch_indices{};
  /// `[sequences]` slots of `final_states`, if they differ.
  std::optional<Tensor> dst_state_batch_indices{};
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped.
  std::int64_t pad_slot_id = -1;
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  std::optional<Tensor> checkpoint_offsets{};
  /// Shaped like `checkpoint_offsets`; the slot for each.
  std::optional<Tensor> checkpoint_indices{};
  /// The pool of those slots. By default `final_states`.
  std::optional<Tensor> checkpoint_states{};
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

}  // namespace plait
