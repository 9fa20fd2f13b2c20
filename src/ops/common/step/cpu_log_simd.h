// The inner loops of deferred writes on the CPU.
#pragma once

#include "ops/common/step/cpu_rows.h"

namespace plait::step {

/// fp32 along dstate, padded with zeros to a multiple of 16.
struct alignas(32) CpuVector {
  float value[max_dstate];
};

/// A number for each row of a run.
struct CpuColumn {
  float value[CpuRows::max_rows];
};

/// Rows from `first_row` of a run. The vectors that meet them are in their dtype's strip order.
struct CpuBase {
  DType dtype;
  CpuRows::Lines lines;
  int first_row, rows, dstate;
};

// `matvec` sets sums[i] = base . rhs[i]. `fold` sets base = base * decay + the sum of
// values[i] * vectors[i]^T, whose NaNs must be quiet.
namespace portable {
void matvec(const CpuBase& base, const CpuVector* rhs, int count, CpuColumn* sums);
void fold(const CpuBase& base, const CpuVector& decay, const CpuVector* vectors,
          const CpuColumn* values, int count);
}  // namespace portable
namespace avx2 {
void matvec(const CpuBase& base, const CpuVector* rhs, int count, CpuColumn* sums);
void fold(const CpuBase& base, const CpuVector& decay, const CpuVector* vectors,
          const CpuColumn* values, int count);
}  // namespace avx2

}  // namespace plait::step
