// Checks that every convolution shares, alone or in a fused layer.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/conv/params.h"
#include "plait/conv.h"

namespace plait::conv {

/// What the call's arguments are named.
struct Names {
  const char *weight, *bias, *activation, *history, *windows;
};

inline constexpr Names own_names{"weight", "bias", "activation", "history",
                                 "intermediate_states_buffer"};

/// Leaves the dtypes of the states unset.
Filter check_filter(const ConvFilter& filter, const Names& names, DType input, i64 channels,
                    Checker& checker, Config& c);

void require_columns(const char* name, const Tensor& state, const Config& c);

/// For a decode step whose routing is checked.
Pool check_pool(const Tensor& state, const std::optional<Tensor>& windows, const Names& names,
                i64 channels, const step::Protocol& s, Checker& checker, Config& c,
                step::Routing& p);

}  // namespace plait::conv
