#include "ops/common/step/cpu_log_simd.h"

#include "ops/common/step/cpu_walk.h"

namespace plait::step::PLAIT_ISA {
namespace {

using cpu::Strip;

// `known_dstate` is 0, or a common size for which a row's loop unrolls whole.
template <DType dtype, int known_dstate, int count>
PLAIT_INLINE void matvec_row(const CpuBase& base, int row, const CpuVector* rhs, CpuColumn* sums) {
  constexpr i64 bytes = size_of(dtype);
  const int dstate = known_dstate > 0 ? known_dstate : base.dstate;
  const char* from = base.lines.first + row * base.lines.stride;
  Strip found[count] = {};
#pragma GCC unroll 8
  for (int n = 0; n < dstate; n += Strip::size) {
    if (known_dstate == 0 || n * bytes % 64 == 0)
      __builtin_prefetch(from + n * bytes + cpu_prefetch_bytes);
    const Strip state = load_part<dtype>(from + n * bytes, dstate - n);
    for (int i = 0; i < count; ++i) found[i] = found[i] + state * strip_at(rhs[i].value + n);
  }
  for (int i = 0; i < count; ++i) sums[i].value[base.first_row + row] = cpu::sum(found[i]);
}

template <DType dtype, int known_dstate>
void matvec_rows(const CpuBase& base, const CpuVector* rhs, int count, CpuColumn* sums) {
  for (int row = 0; row < base.rows; ++row) {
    int i = 0;
    for (; i + 2 <= count; i += 2) matvec_row<dtype, known_dstate, 2>(base, row, rhs + i, sums + i);
    if (i < count) matvec_row<dtype, known_dstate, 1>(base, row, rhs + i, sums + i);
  }
}

template <DType dtype>
void matvec_as(const CpuBase& base, const CpuVector* rhs, int count, CpuColumn* sums) {
  if (base.dstate == 128) return matvec_rows<dtype, 128>(base, rhs, count, sums);
  matvec_rows<dtype, 0>(base, rhs, count, sums);
}

// Several rows share each load of a vector, and their sums do not wait for each other.
template <DType dtype, int rows>
PLAIT_INLINE void fold_rows(const CpuBase& base, int row, const CpuVector& decay,
                            const CpuVector* vectors, const CpuColumn* values, int count) {
  for (int n = 0; n < base.dstate; n += Strip::size) {
    char* first = base.lines.first + row * base.lines.stride + i64{n} * size_of(dtype);
    const int left = base.dstate - n;
    Strip sums[rows];
#pragma GCC unroll 4
    for (int r = 0; r < rows; ++r)
      sums[r] = load_part<dtype>(first + r * base.lines.stride, left) * strip_at(decay.value + n);
    for (int i = 0; i < count; ++i) {
      const Strip vector = strip_at(vectors[i].value + n);
#pragma GCC unroll 4
      for (int r = 0; r < rows; ++r)
        sums[r] = sums[r] + Strip::of(values[i].value[base.first_row + row + r]) * vector;
    }
#pragma GCC unroll 4
    for (int r = 0; r < rows; ++r) store_part<dtype>(first + r * base.lines.stride, sums[r], left);
  }
}

template <DType dtype>
void fold_as(const CpuBase& base, const CpuVector& decay, const CpuVector* vectors,
             const CpuColumn* values, int count) {
  int row = 0;
  for (; row + 4 <= base.rows; row += 4)
    fold_rows<dtype, 4>(base, row, decay, vectors, values, count);
  for (; row < base.rows; ++row) fold_rows<dtype, 1>(base, row, decay, vectors, values, count);
}

}  // namespace

void matvec(const CpuBase& base, const CpuVector* rhs, int count, CpuColumn* sums) {
  if (base.dtype == DType::bfloat16) return matvec_as<DType::bfloat16>(base, rhs, count, sums);
  if (base.dtype == DType::float16) return matvec_as<DType::float16>(base, rhs, count, sums);
  matvec_as<DType::float32>(base, rhs, count, sums);
}

void fold(const CpuBase& base, const CpuVector& decay, const CpuVector* vectors,
          const CpuColumn* values, int count) {
  if (base.dtype == DType::bfloat16)
    return fold_as<DType::bfloat16>(base, decay, vectors, values, count);
  if (base.dtype == DType::float16)
    return fold_as<DType::float16>(base, decay, vectors, values, count);
  fold_as<DType::float32>(base, decay, vectors, values, count);
}

}  // namespace plait::step::PLAIT_ISA
