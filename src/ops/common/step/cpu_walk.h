// A row's walk through a sequence's tokens, for the families' *_simd.cpp files.
#pragma once

#include "cpu/simd.h"
#include "ops/common/step/cpu_rows.h"

namespace plait::step {

/// Hardware prefetchers stop at each page's end, and fall behind a loop with this much arithmetic.
inline constexpr int cpu_prefetch_bytes = 2048;

PLAIT_INLINE cpu::Strip strip_at(const float* values) {
  return {cpu::load<cpu::Floats>(values), cpu::load<cpu::Floats>(values + 8)};
}

/// A strip, or as much of one as lies within the `left` elements to its line's end.
template <DType dtype>
PLAIT_INLINE cpu::Strip load_part(const char* from, int left) {
  return left >= cpu::Strip::size ? cpu::load_strip<dtype>(from)
                                  : cpu::load_strip<dtype>(from, left);
}

template <DType dtype>
PLAIT_INLINE void store_part(char* to, const cpu::Strip& strip, int left) {
  if (left >= cpu::Strip::size) return cpu::store_strip<dtype>(to, strip);
  cpu::store_strip<dtype>(to, strip, left);
}

/// The decode step proper: one token, whole strips, one state to keep.
PLAIT_INLINE bool streams(const CpuRows& work) {
  const CpuRows::Token& token = work.tokens[0];
  return work.count == 1 && !work.transposed && work.dstate % cpu::Strip::size == 0 &&
         token.slot.first != nullptr && token.snapshot.first == nullptr;
}

/// Any call. `advance(token, from, to)` takes a token from one array of strips to another, and each
/// stays in fp32 for the tokens that continue it. The strips are those of row `row`; or if the
/// state is transposed, of that row and the next 15 in each column.
template <DType dtype, bool transposed, class Advance>
PLAIT_INLINE void walk_strips(CpuRows& work, int row, Advance advance) {
  using cpu::Strip;
  constexpr i64 bytes = size_of(dtype);
  Strip history[max_tokens + 1][transposed ? max_dstate : max_dstate / Strip::size];
  const auto for_strips = [&](const CpuRows::Lines& lines, auto visit)
      __attribute__((always_inline)) {
    for (int n = 0; n < work.dstate; n += transposed ? 1 : Strip::size) {
      if (transposed) {
        visit(n, lines.first + n * lines.stride + row * bytes, work.rows - row);
      } else {
        visit(n / Strip::size, lines.first + row * lines.stride + n * bytes, work.dstate - n);
      }
    }
  };
  for_strips(
      work.source, [&](int i, const char* from, int left) __attribute__((always_inline)) {
        history[0][i] = load_part<dtype>(from, left);
      });
  for (int t = 0; t < work.count; ++t) {
    CpuRows::Token& token = work.tokens[t];
    advance(token, history[token.parent + 1], history[t + 1]);
    const CpuRows::Lines copies[] = {token.slot, token.snapshot};
    for (const CpuRows::Lines& kept : copies) {
      if (kept.first == nullptr) continue;
      for_strips(
          kept, [&](int i, char* to, int left) __attribute__((always_inline)) {
            store_part<dtype>(to, history[t + 1][i], left);
          });
    }
  }
}

}  // namespace plait::step
