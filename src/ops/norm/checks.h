// Checks that the norm shares with the fused layers.
#pragma once

#include "core/checks.h"
#include "ops/norm/config.h"

namespace plait::norm {

inline bool is_sigmoid(const char* name, std::string_view activation) {
  static constexpr std::array activations{"silu", "sigmoid"};
  return choose(name, activation, activations) == 1;
}

inline void check_group_size(const char* name, i64 size, i64 width) {
  if (size < 1 || size > max_group_size || width % size != 0) {
    fail<ValueError>(name, " is ", size, "; expected a divisor of the width, ", width, ", up to ",
                     max_group_size, ". A group cannot be split between calls");
  }
}

}  // namespace plait::norm
