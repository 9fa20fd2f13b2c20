#include "ops/step/cpu_log_simd.h"

#include "ops/step/cpu_walk.h"

namespace plait::step::PLAIT_ISA {

using cpu::Strip;

void dots(const CpuVector& row, const CpuVector* vectors, int count, int dstate, float* sums) {
  for (int i = 0; i < count; ++i) {
    Strip sum{};
    for (int n = 0; n < dstate; n += Strip::size)
      sum = sum + strip_at(row.value + n) * strip_at(vectors[i].value + n);
    sums[i] = cpu::sum(sum);
  }
}

void add_weighted(CpuVector& row, const CpuVector* vectors, int count, int dstate,
                  const float* weights) {
  for (int n = 0; n < dstate; n += Strip::size) {
    Strip sum = strip_at(row.value + n);
    for (int i = 0; i < count; ++i)
      sum = sum + Strip::of(weights[i]) * strip_at(vectors[i].value + n);
    cpu::store_strip<DType::float32>(reinterpret_cast<char*>(row.value + n), sum);
  }
}

}  // namespace plait::step::PLAIT_ISA
