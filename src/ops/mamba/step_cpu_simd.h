// The CPU's inner loop. A token's `input` is dt * x.
#pragma once

#include "ops/common/step/cpu_rows.h"

namespace plait::ssu {

namespace portable {
void update_rows(step::CpuRows& work);
}
namespace avx2 {
void update_rows(step::CpuRows& work);
}

}  // namespace plait::ssu
