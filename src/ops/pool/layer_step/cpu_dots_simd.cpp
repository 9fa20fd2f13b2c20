#include "cpu/simd.h"
#include "ops/pool/layer_step/cpu_dots.h"

namespace plait::pool::step::PLAIT_ISA {

void dots(const float* line, const Line* lines, int count, int columns, float* sums) {
  using cpu::Floats;
  for (int i = 0; i < count; ++i) {
    Floats sum{};
    for (int n = 0; n < columns; n += 8)
      sum += cpu::load<Floats>(line + n) * cpu::load<Floats>(lines[i] + n);
    sums[i] = cpu::sum(sum);
  }
}

}  // namespace plait::pool::step::PLAIT_ISA
