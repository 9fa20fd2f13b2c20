// Whether two strided views share a byte.
#pragma once

#include "plait/tensor.h"

namespace plait {

/// For tensors that are not empty. In general that is a knapsack problem, so the search has a
/// limit, past which it says no. Slices, transposes and interleavings of one buffer take a few
/// steps.
bool share_a_byte(const Tensor& a, const Tensor& b);

}  // namespace plait
