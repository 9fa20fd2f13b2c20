// The checks of StepOptions and of a pool of states, for every decode step.
#pragma once

#include "core/checks.h"
#include "ops/common/step/params.h"
#include "plait/sequences.h"

namespace plait::step {

/// The axes that come first in each input. Those that the call's layout lacks are marked absent, so
/// one list of axes fits every layout.
struct LeadingAxes {
  Axis sequences, tokens;

  int rank() const { return (sequences.present ? 1 : 0) + (tokens.present ? 1 : 0); }
};

/// From an input that has `rank` further axes, which `inner` names for messages.
LeadingAxes read_leading_axes(const std::optional<Tensor>& cu_seqlens, const char* name,
                              const Tensor& input, int rank, const char* inner);

/// All the options but the snapshots' buffer, for a pool of `slots`.
void check_routing(const StepOptions& options, const LeadingAxes& lead, i64 slots, Checker& checker,
                   Protocol& c, Routing& p);

/// A sequence's tokens must fit the `width` columns that argument `name` has for them. Fixed
/// lengths are refused here; packed ones, which only the device knows, are cut to fit.
void fit_tokens(const Protocol& c, const char* name, const char* what, i64 width, Routing& p);

/// The rows and steps of a buffer of snapshots, whose states have `rank` axes.
std::array<Axis, 2> check_snapshot_axes(const char* name, const Tensor& buffer, int rank,
                                        const Protocol& c, Routing& p);

struct Heads {
  Axis heads, groups, head_dim, dstate;
};

/// A Config of any recurrent step and its Params, with the call's fields set and the plan's zero.
template <class C, class P>
struct Problem {
  Device device;
  C config;
  P params;
  int groups;
};

/// The options, the pool, the snapshots and the sizes. If `transposable`, states may be contiguous
/// along head_dim in place of dstate.
void check_recurrence(const StepOptions& options, const StateStorage& storage, const Tensor& state,
                      const LeadingAxes& lead, const Heads& shape, bool transposable,
                      Checker& checker, Config& c, Params& p);

/// The part of that which concerns `storage`. It leaves the log's own shape to `check_log`.
void check_storage(const StateStorage& storage, const StepOptions& options, const Heads& shape,
                   Checker& checker, Config& c, Params& p);

/// Once the inputs' dtype is set.
void check_log(const StateStorage& storage, const Heads& shape, LogKind kind, Checker& checker,
               Config& c, Params& p);

}  // namespace plait::step
