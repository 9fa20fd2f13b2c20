#include "cpu/simd.h"
#include "ops/norm/cpu_group.h"

namespace plait::norm::PLAIT_ISA {

using cpu::Floats;

void normalise(CpuGroup& group, const Config& c, float eps) {
  const Rule rule{c.gated, c.sigmoid, c.norm_first};
  const int size = c.size;
  Floats squares{};
  for (int i = 0; i < size; i += 8) {
    const Floats gate = rule.gate(
        cpu::load<Floats>(&group.z[i]),
        [](const Floats& z) __attribute__((always_inline)) { return cpu::sigmoids(z); });
    const auto [value, factor] = rule.split(cpu::load<Floats>(&group.x[i]), gate);
    squares += value * value;
    cpu::store(&group.x[i], value * factor * cpu::load<Floats>(&group.weight[i]));
  }
  if (!c.normed) return;
  const float scale = inverse_rms(cpu::sum(squares), size, eps);
  for (int i = 0; i < size; i += 8) cpu::store(&group.x[i], cpu::load<Floats>(&group.x[i]) * scale);
}

}  // namespace plait::norm::PLAIT_ISA
