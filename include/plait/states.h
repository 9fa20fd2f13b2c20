// Written by `python -m api` from api/operations. Edit those, not this.
//
// Upkeep of state pools. docs/states.md gives the details.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/log_shape.h"
#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

struct ResetStatesArgs {
  /// `[slots, ...]`, of any dtype and strides.
  std::optional<Tensor> ssm_states{};
  /// Likewise. One of the two may be absent.
  std::optional<Tensor> conv_states{};
  /// `[requests]` slots, int32 or int64.
  Tensor state_indices;
  /// `[requests]` flags; a request whose flag is set keeps its slots.
  Tensor has_initial_states;
  /// This slot is skipped, like any outside a pool.
  std::int64_t pad_slot_id = -1;
  /// That of `ssm_states`. Those slots' logs are emptied.
  std::optional<Tensor> log{};
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
  std::optional<Tensor> state_scale{};
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Zeroes the pools' slots of each request that has no initial state, in one launch.
void reset_states(const ResetStatesArgs& args, Stream stream = nullptr);
Plan explain(const ResetStatesArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const ResetStatesArgs& args,
                                    const std::optional<Target>& target = {});

struct CopyStatesArgs {
  /// Each `[slots, ...]`, of any dtype and strides.
  std::span<const Tensor> pools{};
  /// `[requests]` or `[requests, columns]` slots.
  Tensor src_indices;
  /// `[requests]` slots. None may be a slot that another request reads.
  Tensor dst_indices;
  /// Each `[slots, ..., window]`. They read column 0 of `src_indices`.
  std::span<const Tensor> conv_pools{};
  /// For each of `pools`, another pool to read instead.
  std::span<const Tensor> sources{};
  /// Those of `pools`. Each counts as two.
  std::span<const Tensor> logs{};
  /// `[requests]`. `pools` read column `count - 1`, and `conv_pools` drop the first `count - 1`
  /// steps of the window. `logs` keep that many drafts.
  std::optional<Tensor> num_accepted_tokens{};
  /// `[batch, T]`; after a tree, which tokens were accepted.
  std::optional<Tensor> accepted_token_indices{};
  /// With those and `conv_pools`, the number of past inputs in a window.
  std::optional<std::int64_t> conv_history{};
  /// This slot is skipped, like any outside a pool.
  std::int64_t pad_slot_id = -1;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Copies each request's source slot to its destination in up to 12 pools, in one launch.
///
/// A destination keeps its old log unless that is in `logs`. With `sources`, empty it with
/// `reset_states` first. A copy with `num_accepted_tokens` spends the count, so the destination's
/// next step takes 1.
void copy_states(const CopyStatesArgs& args, Stream stream = nullptr);
Plan explain(const CopyStatesArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CopyStatesArgs& args,
                                    const std::optional<Target>& target = {});

struct FlushArgs {
  /// `[slots, heads, head_dim, dstate]`.
  Tensor state;
  /// That of `state`.
  Tensor log;
  /// `[requests]` slots.
  Tensor state_batch_indices;
  /// This slot is skipped, like any outside a pool.
  std::int64_t pad_slot_id = -1;
  /// `[requests]`, as for the slots' next step.
  std::optional<Tensor> num_accepted_tokens{};
  /// `[batch, T]`; after a tree, which tokens were accepted.
  std::optional<Tensor> accepted_token_indices{};
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.
  std::optional<Tensor> state_scale{};
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  std::optional<Tensor> rand_seed{};
  /// Of the generator for that.
  std::int64_t philox_rounds = 10;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Folds those slots' logs into their states, which are then ordinary, and empties the logs.
///
/// It moves no convolution window. After drafts, give the next step the same count; or before a
/// prefill, `copy_states` each slot of `conv_pools` onto itself with that count. For one call over
/// many layers, stack them as more heads and groups, or as more slots.
void flush(const FlushArgs& args, Stream stream = nullptr);
Plan explain(const FlushArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const FlushArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
