// The CPU's inner loop: one line of floats against several.
#pragma once

#include "ops/pool/slot.h"

namespace plait::pool::step {

/// Zero from the state's last column up to the next multiple of 8.
using Line = float[most_columns];

// sums[i] = line . lines[i]
namespace portable {
void dots(const float* line, const Line* lines, int count, int columns, float* sums);
}
namespace avx2 {
void dots(const float* line, const Line* lines, int count, int columns, float* sums);
}

}  // namespace plait::pool::step
