#include "cpu/simd.h"
#include "ops/mamba/selective_state_update/cpu_rows.h"

namespace plait::ssu::PLAIT_ISA {
namespace {

using cpu::Floats;
using cpu::Strip;

PLAIT_INLINE Strip strip_at(const float* values) {
  return {cpu::load<Floats>(values), cpu::load<Floats>(values + 8)};
}

PLAIT_INLINE void advance(Strip& state, const Strip& decay, const Floats& input,
                          const CpuRows::Token& token, int n, Strip& sums) {
  const Strip B = strip_at(token.B + n);
  const Strip C = strip_at(token.C + n);
  state.first = mamba::advance(state.first, decay.first, input, B.first);
  state.second = mamba::advance(state.second, decay.second, input, B.second);
  sums.first += state.first * C.first;
  sums.second += state.second * C.second;
}

// The decode step proper: one token, one decay to a row, whole strips, one state to keep.
// `known_dstate` is 0, or a common size for which a row's loop unrolls whole.
template <DType dtype, int known_dstate>
void stream_rows(CpuRows& work) {
  constexpr i64 bytes = size_of(dtype);
  // Hardware prefetchers stop at each page's end, and fall behind a loop with this much arithmetic.
  constexpr int ahead = 2048;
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
      if (known_dstate == 0 || n * bytes % 64 == 0) __builtin_prefetch(from + n * bytes + ahead);
      Strip state = cpu::load_strip<dtype>(from + n * bytes);
      advance(state, decay, input, token, n, sums);
      cpu::store_strip<dtype>(to + n * bytes, state);
    }
    token.sums[row] = cpu::sum(sums.first + sums.second);
  }
}

// Any call. A row's state after each token stays in fp32, for the tokens that continue it.
template <DType dtype>
void walk_row(CpuRows& work, int row) {
  constexpr i64 bytes = size_of(dtype);
  Strip history[max_tokens + 1][max_dstate / Strip::size];
  const int whole = work.dstate / Strip::size * Strip::size;
  const int rest = work.dstate - whole;

  const char* from = work.source.first + row * work.source.stride;
  for (int n = 0; n < whole; n += Strip::size) {
    history[0][n / Strip::size] = cpu::load_strip<dtype>(from + n * bytes);
  }
  if (rest > 0)
    history[0][whole / Strip::size] = cpu::load_strip<dtype>(from + whole * bytes, rest);

  for (int t = 0; t < work.count; ++t) {
    CpuRows::Token& token = work.tokens[t];
    Strip* states = history[t + 1];
    const Strip tied{cpu::splat(token.decay[row]), cpu::splat(token.decay[row])};
    const Floats input = cpu::splat(token.input[row]);
    Strip sums{};
    for (int n = 0; n < work.dstate; n += Strip::size) {
      Strip state = history[token.parent + 1][n / Strip::size];
      advance(state, work.tied ? tied : strip_at(token.decay + n), input, token, n, sums);
      states[n / Strip::size] = state;
    }
    token.sums[row] = cpu::sum(sums.first + sums.second);

    const CpuRows::Rows copies[] = {token.slot, token.snapshot};
    for (const CpuRows::Rows& kept : copies) {
      if (kept.first == nullptr) continue;
      char* to = kept.first + row * kept.stride;
      for (int n = 0; n < whole; n += Strip::size) {
        cpu::store_strip<dtype>(to + n * bytes, states[n / Strip::size]);
      }
      if (rest > 0) cpu::store_strip<dtype>(to + whole * bytes, states[whole / Strip::size], rest);
    }
  }
}

template <DType dtype>
void update(CpuRows& work) {
  const CpuRows::Token& token = work.tokens[0];
  if (work.count == 1 && work.tied && work.dstate % Strip::size == 0 &&
      token.slot.first != nullptr && token.snapshot.first == nullptr) {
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
