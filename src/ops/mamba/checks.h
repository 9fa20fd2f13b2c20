// Limits and checks that the family's operations share, so that prefill and decode agree.
#pragma once

#include <utility>

#include "core/checks.h"
#include "ops/common/step/params.h"
#include "ops/mamba/recurrence.h"

namespace plait::mamba {

inline constexpr i64 max_head_dim = 1024;

inline void check_groups(i64 groups, i64 heads) {
  if (groups < 1 || heads % groups != 0) {
    fail<ValueError>("B has ", groups, " groups; expected a divisor of the ", heads, " heads");
  }
}

inline StepRule check_step_rule(bool softplus,
                                const std::optional<std::pair<double, double>>& limit) {
  const auto [low, high] = limit.value_or(std::pair<double, double>(-infinity(), infinity()));
  if (!(low <= high)) {
    fail<ValueError>("dt_limit is (", low, ", ", high, "); expected (low, high) with low <= high");
  }
  return {static_cast<float>(low), static_cast<float>(high), softplus};
}

}  // namespace plait::mamba
