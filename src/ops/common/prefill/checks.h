// The checks of PrefillOptions, for every prefill.
#pragma once

#include "core/checks.h"
#include "ops/common/prefill/params.h"
#include "plait/sequences.h"

namespace plait::prefill {

inline constexpr i64 max_tokens = i64{1} << 30;

/// The axes of one state. A size of -1 is each tensor's own.
using StateAxes = std::array<Axis, 3>;

/// Without offsets, there are `sequences` of `tokens` each. The caller checks the states' strides.
void check_options(const PrefillOptions& options, i64 tokens, i64 sequences, const StateAxes& state,
                   Checker& checker, Params& p);

/// Calls `visit(name, tensor)` for each tensor of states that was given.
template <class Visit>
void for_states(const PrefillOptions& options, Visit visit) {
  if (options.initial_states) visit("initial_states", *options.initial_states);
  if (options.final_states) visit("final_states", *options.final_states);
  if (options.checkpoint_states) visit("checkpoint_states", *options.checkpoint_states);
}

/// The dtype of final states and checkpoints.
inline DType kept_dtype(const PrefillOptions& options) {
  return dtype_of(options.final_states ? options.final_states : options.checkpoint_states);
}

}  // namespace plait::prefill
