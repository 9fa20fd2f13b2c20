#include "cpu/simd.h"
#include "ops/conv/cpu_filter.h"

namespace plait::conv::PLAIT_ISA {

void convolve(const CpuFilter& filter, const float* const* inputs, float* y) {
  using cpu::Floats;
  for (int n = 0; n < filter.channels; n += 8) {
    auto sum = cpu::load<Floats>(&filter.bias[n]);
    for (int i = 0; i < filter.width; ++i) {
      sum += cpu::load<Floats>(&filter.weight[i][n]) * cpu::load<Floats>(inputs[i] + n);
    }
    cpu::store(y + n, filter.silu ? sum * cpu::sigmoids(sum) : sum);
  }
}

}  // namespace plait::conv::PLAIT_ISA
