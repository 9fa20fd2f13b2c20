#include "ops/delta/step_cpu_simd.h"

#include "ops/common/step/cpu_walk.h"

namespace plait::delta_step::PLAIT_ISA {
namespace {

using cpu::Strip;
using step::CpuRows;
using step::strip_at;

// Takes a token through one row, whose strip i comes from `load(i)` and goes to `store(i, strip)`.
template <class Load, class Store>
PLAIT_INLINE void advance_row(CpuRows::Token& token, int row, int strips, Load load, Store store) {
  Strip state[step::max_dstate / Strip::size];
  Strip Sk{};
#pragma GCC unroll 8
  for (i64 i = 0; i < strips; ++i) {
    state[i] = load(i) * strip_at(token.decay + i * Strip::size);
    Sk = Sk + state[i] * strip_at(token.B + i * Strip::size);
  }
  const Strip u = Strip::of(token.rate * (token.input[row] - cpu::sum(Sk)));
  Strip sums{};
#pragma GCC unroll 8
  for (i64 i = 0; i < strips; ++i) {
    const Strip updated = state[i] + u * strip_at(token.B + i * Strip::size);
    sums = sums + updated * strip_at(token.C + i * Strip::size);
    store(i, updated);
  }
  token.y[row] = cpu::sum(sums);
}

// `known_dstate` is 0, or a common size for which a row's loops unroll whole.
template <DType dtype, int known_dstate>
void stream_rows(CpuRows& work) {
  constexpr i64 bytes = i64{Strip::size} * size_of(dtype);
  CpuRows::Token& token = work.tokens[0];
  for (int row = 0; row < work.rows; ++row) {
    const char* from = work.source.first + row * work.source.stride;
    char* to = token.slot.first + row * token.slot.stride;
    const auto load = [&](i64 i) {
      __builtin_prefetch(from + i * bytes + step::cpu_prefetch_bytes);
      return cpu::load_strip<dtype>(from + i * bytes);
    };
    advance_row(token, row, (known_dstate > 0 ? known_dstate : work.dstate) / Strip::size, load,
                [&](i64 i, const Strip& strip) { cpu::store_strip<dtype>(to + i * bytes, strip); });
  }
}

template <DType dtype>
void walk_row(CpuRows& work, int row) {
  const int strips = (work.dstate + Strip::size - 1) / Strip::size;
  step::walk_strips<dtype, false>(work, row,
                                  [&](CpuRows::Token& token, const Strip* from, Strip* to) {
                                    advance_row(
                                        token, row, strips, [&](i64 i) { return from[i]; },
                                        [&](i64 i, const Strip& strip) { to[i] = strip; });
                                  });
}

// Sixteen rows of a transposed state, side by side.
template <DType dtype>
void walk_columns(CpuRows& work, int row) {
  step::walk_strips<dtype, true>(
      work, row, [&](CpuRows::Token& token, const Strip* from, Strip* to) {
        Strip Sk{};
        for (int n = 0; n < work.dstate; ++n) {
          to[n] = from[n] * Strip::of(token.decay[n]);
          Sk = Sk + to[n] * Strip::of(token.B[n]);
        }
        const Strip u = Strip::of(token.rate) * (strip_at(token.input + row) + Sk * Strip::of(-1));
        Strip sums{};
        for (int n = 0; n < work.dstate; ++n) {
          to[n] = to[n] + u * Strip::of(token.B[n]);
          sums = sums + to[n] * Strip::of(token.C[n]);
        }
        for (int i = 0; i < 8; ++i) {
          token.y[row + (dtype == DType::bfloat16 ? 2 * i : i)] = sums.first[i];
          token.y[row + (dtype == DType::bfloat16 ? 2 * i + 1 : 8 + i)] = sums.second[i];
        }
      });
}

template <DType dtype>
void update(CpuRows& work) {
  if (step::streams(work))
    return work.dstate == 128 ? stream_rows<dtype, 128>(work) : stream_rows<dtype, 0>(work);
  for (int row = 0; row < work.rows; row += work.transposed ? Strip::size : 1) {
    work.transposed ? walk_columns<dtype>(work, row) : walk_row<dtype>(work, row);
  }
}

}  // namespace

void update_rows(CpuRows& work) {
  if (work.dtype == DType::bfloat16) return update<DType::bfloat16>(work);
  if (work.dtype == DType::float16) return update<DType::float16>(work);
  update<DType::float32>(work);
}

}  // namespace plait::delta_step::PLAIT_ISA
