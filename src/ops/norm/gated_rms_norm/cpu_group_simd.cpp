#include "cpu/simd.h"
#include "ops/norm/gated_rms_norm/cpu_group.h"

namespace plait::norm::PLAIT_ISA {

using cpu::Floats;

void normalise(CpuGroup& group, Rule rule, int size, float eps) {
  Floats squares{};
  for (int i = 0; i < size; i += 8) {
    const auto [value, factor] = rule.split(
        cpu::load<Floats>(&group.x[i]), cpu::load<Floats>(&group.z[i]),
        [](const Floats& z) __attribute__((always_inline)) { return cpu::sigmoids(z); });
    squares += value * value;
    cpu::store(&group.x[i], value * factor * cpu::load<Floats>(&group.weight[i]));
  }
  const float scale = inverse_rms(cpu::sum(squares), size, eps);
  for (int i = 0; i < size; i += 8) cpu::store(&group.x[i], cpu::load<Floats>(&group.x[i]) * scale);
}

}  // namespace plait::norm::PLAIT_ISA
