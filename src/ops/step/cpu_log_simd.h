// The inner loops of deferred writes on the CPU.
#pragma once

#include "ops/step/params.h"

namespace plait::step {

/// fp32 along dstate, padded with zeros to a multiple of 16.
struct alignas(32) CpuVector {
  float value[max_dstate];
};

// `dots` sets sums[i] = row . vectors[i], and `add_weighted` adds weights[i] * vectors[i] to the
// row.
namespace portable {
void dots(const CpuVector& row, const CpuVector* vectors, int count, int dstate, float* sums);
void add_weighted(CpuVector& row, const CpuVector* vectors, int count, int dstate,
                  const float* weights);
}  // namespace portable
namespace avx2 {
void dots(const CpuVector& row, const CpuVector* vectors, int count, int dstate, float* sums);
void add_weighted(CpuVector& row, const CpuVector* vectors, int count, int dstate,
                  const float* weights);
}  // namespace avx2

}  // namespace plait::step
