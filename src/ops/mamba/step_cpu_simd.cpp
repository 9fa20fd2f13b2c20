#include "ops/mamba/step_cpu_simd.h"

#include "ops/common/step/cpu_walk.h"
#include "ops/mamba/recurrence.h"

namespace plait::ssu::PLAIT_ISA {
namespace {

using cpu::Floats;
using cpu::Strip;
using step::CpuRows;
using step::strip_at;

PLAIT_INLINE void advance(Strip& state, const Strip& decay, const Floats& input,
                          const CpuRows::Token& token, int n, Strip& sums) {
  const Strip B = strip_at(token.B + n);
  const Strip C = strip_at(token.C + n);
  state.first = mamba::advance(state.first, decay.first, input, B.first);
  state.second = mamba::advance(state.second, decay.second, input, B.second);
  sums.first += state.first * C.first;
  sums.second += state.second * C.second;
}

// `known_dstate` is 0, or a common size for which a row's loop unrolls whole.
template <DType dtype, int known_dstate>
void stream_rows(CpuRows& work) {
  constexpr i64 bytes = size_of(dtype);
  CpuRows::Token& token = work.tokens[0];
  const int dstate = known_dstate > 0 ? known_dstate : work.dstate;
  for (int row = 0; row < work.rows; ++row) {
    const char* from = work.source.first + row * work.source.stride;
    char* to = token.slot.first + row * token.slot.stride;
    const Strip decay{cpu::splat(token.decay[row]), cpu::splat(token.decay[row])};
    const Floats input = cpu::splat(token.input[row]);
    Strip sums{};
#pragma GCC unroll 16
    for (int n = 0; n < dstate; n += Strip::size) {
      if (known_dstate == 0 || n * bytes % 64 == 0)
        __builtin_prefetch(from + n * bytes + step::cpu_prefetch_bytes);
      Strip state = cpu::load_strip<dtype>(from + n * bytes);
      advance(state, decay, input, token, n, sums);
      cpu::store_strip<dtype>(to + n * bytes, state);
    }
    token.y[row] = cpu::sum(sums.first + sums.second);
  }
}

template <DType dtype>
void walk_row(CpuRows& work, int row) {
  step::walk_strips<dtype, false>(
      work, row, [&](CpuRows::Token& token, const Strip* from, Strip* to) {
        const Strip tied{cpu::splat(token.decay[row]), cpu::splat(token.decay[row])};
        const Floats input = cpu::splat(token.input[row]);
        Strip sums{};
        for (int n = 0; n < work.dstate; n += Strip::size) {
          Strip state = from[n / Strip::size];
          advance(state, work.tied ? tied : strip_at(token.decay + n), input, token, n, sums);
          to[n / Strip::size] = state;
        }
        token.y[row] = cpu::sum(sums.first + sums.second);
      });
}

template <DType dtype>
void update(CpuRows& work) {
  if (work.tied && step::streams(work)) {
    if (work.dstate == 128) return stream_rows<dtype, 128>(work);
    if (work.dstate == 256) return stream_rows<dtype, 256>(work);
    return stream_rows<dtype, 0>(work);
  }
  for (int row = 0; row < work.rows; ++row) walk_row<dtype>(work, row);
}

}  // namespace

void update_rows(CpuRows& work) {
  if (work.dtype == DType::bfloat16) return update<DType::bfloat16>(work);
  if (work.dtype == DType::float16) return update<DType::float16>(work);
  update<DType::float32>(work);
}

}  // namespace plait::ssu::PLAIT_ISA
