// Limits and checks that the family's operations share, so that prefill and decode agree.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/delta/recurrence.h"
#include "plait/delta_rule.h"

namespace plait::delta {

/// The sizes are read from the arguments named.
step::Heads check_heads(const char* values, i64 heads, i64 value_dim, const char* keys,
                        i64 key_heads, i64 key_dim);

/// Sets those of `gates` that are plain numbers.
void check_numbers(const DeltaRuleGates& a, i64 key_dim, bool raw_beta, Gates& gates);

/// With `raw`, the caller supplies a and b from elsewhere, and sets their views and dtypes.
Gates check_gates(const DeltaRuleGates& gates, const step::LeadingAxes& lead,
                  const step::Heads& shape, Checker& checker, GateForm& form, bool raw = false);

}  // namespace plait::delta
