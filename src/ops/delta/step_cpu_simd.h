// The CPU's inner loop. A token's `input` is v, in strip order if the state is transposed, and its
// `rate` is beta.
#pragma once

#include "ops/common/step/cpu_rows.h"

namespace plait::delta_step {

namespace portable {
void update_rows(step::CpuRows& work);
}
namespace avx2 {
void update_rows(step::CpuRows& work);
}

}  // namespace plait::delta_step
