#include "cpu/simd.h"
#include "ops/attention/paged_attention/cpu_slice.h"

namespace plait::attention::PLAIT_ISA {
namespace {

using cpu::Floats;
using cpu::Words;

constexpr int keys = CpuSlice::keys;

// Rows are a line longer than they need be, so that they do not all share a set of the cache.
struct Widened {
  alignas(64) float rows[keys][max_head_dim + 16];
};

template <DType dtype>
PLAIT_INLINE void widen(const char* const (&from)[keys], int head_dim, Widened& to) {
  for (int key = 0; key < keys; ++key) {
    static constexpr char zeros[2 * max_head_dim] = {};
    const char* row = from[key] != nullptr ? from[key] : zeros;
    for (i64 i = 0; i < head_dim; i += 8)
      cpu::store(&to.rows[key][i], cpu::load_eight<dtype>(row + i * size_of(dtype)));
  }
}

void widen(DType dtype, const char* const (&from)[keys], int head_dim, Widened& to) {
  if (dtype == DType::bfloat16) widen<DType::bfloat16>(from, head_dim, to);
  if (dtype == DType::float16) widen<DType::float16>(from, head_dim, to);
  if (dtype == DType::float8_e4m3fn) widen<DType::float8_e4m3fn>(from, head_dim, to);
  if (dtype == DType::int8) widen<DType::int8>(from, head_dim, to);
}

// Of `rows` rows with 8 / rows keys at a time, so that there are always eight sums under way.
template <int rows>
PLAIT_INLINE void score(const CpuSlice& slice, int first_row, const Widened& k,
                        float (&logits)[rows][keys]) {
  constexpr int width = 8 / rows;
  for (int key = 0; key < keys; key += width) {
    Floats sums[8] = {};
    for (int i = 0; i < slice.head_dim; i += 8) {
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) {
        sums[n] += cpu::load<Floats>(&slice.q[first_row + n / width][i]) *
                   cpu::load<Floats>(&k.rows[key + n % width][i]);
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) logits[n / width][key + n % width] = cpu::sum(sums[n]);
  }
}

PLAIT_INLINE Floats capped(const Floats& logit, float cap) {
  const Floats y = logit * (1 / cap);
  const Floats twice = y * (2 * log2_e);
  const Floats tanh = 1 - 2 / (cpu::powers_of_2(twice > 64.0F ? cpu::splat(64) : twice) + 1);
  const auto divide = [](const Floats& a, const Floats& b) __attribute__((always_inline)) {
    return a / b;
  };
  return y * y < 1.0F ? cap_small_logit(logit, y, divide) : cap * tanh;
}

// Turns a row's logits into weights. Returns what its earlier outputs are rescaled by.
PLAIT_INLINE float weigh(CpuSlice& slice, int row, float (&logits)[keys]) {
  Floats halves[2];
  SoftmaxStats& stats = slice.stats[row];
  float shift = stats.shift;
  for (int h = 0; h < 2; ++h) {
    auto logit = cpu::load<Floats>(&logits[8L * h]);
    if (slice.soft_cap != 0) logit = capped(logit, slice.soft_cap);
    const Words seen = Words{1, 2, 4, 8, 16, 32, 64, 128} & (slice.visible[row] >> 8 * h);
    halves[h] = seen != 0 ? logit : cpu::splat(-infinity());
    for (int i = 0; i < 8; ++i) shift = halves[h][i] > shift ? halves[h][i] : shift;
  }
  const float rescale = shift == stats.shift ? 1 : __builtin_exp2f(stats.shift - shift);
  for (Floats& half : halves) half = cpu::powers_of_2(half - shift);
  cpu::store(logits, halves);
  stats = {shift, stats.sum * rescale + cpu::sum(halves[0] + halves[1])};
  return rescale;
}

// A slice is summed apart and then added, so that many small weights are not lost beside a large
// one.
template <int rows, int vectors>
PLAIT_INLINE void accumulate(CpuSlice& slice, int first_row, int channel, const Widened& v,
                             const float (&weights)[rows][keys], const float (&rescales)[rows]) {
  Floats sums[rows * vectors] = {};
  for (int key = 0; key < keys; ++key) {
#pragma GCC unroll 8
    for (int n = 0; n < rows * vectors; ++n) {
      sums[n] +=
          weights[n / vectors][key] * cpu::load<Floats>(&v.rows[key][channel + n % vectors * 8]);
    }
  }
#pragma GCC unroll 8
  for (int n = 0; n < rows * vectors; ++n) {
    float* output = &slice.outputs[first_row + n / vectors][channel + n % vectors * 8];
    cpu::store(output, cpu::load<Floats>(output) * rescales[n / vectors] + sums[n]);
  }
}

template <int rows>
PLAIT_INLINE void attend(CpuSlice& slice, int first_row, const Widened& k, const Widened& v) {
  float weights[rows][keys];
  float rescales[rows];
  score(slice, first_row, k, weights);
  for (int r = 0; r < rows; ++r) rescales[r] = weigh(slice, first_row + r, weights[r]);
  constexpr int vectors = 8 / rows;
  int channel = 0;
  for (; channel + 8 * vectors <= slice.value_dim; channel += 8 * vectors) {
    accumulate<rows, vectors>(slice, first_row, channel, v, weights, rescales);
  }
  for (; channel < slice.value_dim; channel += 8) {
    accumulate<rows, 1>(slice, first_row, channel, v, weights, rescales);
  }
}

}  // namespace

void attend_slice(CpuSlice& slice) {
  Widened k;
  Widened v;
  widen(slice.dtype, slice.stored.k, slice.head_dim, k);
  widen(slice.dtype, slice.stored.v, slice.value_dim, v);
  int row = 0;
  for (; row + 4 <= slice.rows; row += 4) attend<4>(slice, row, k, v);
  for (; row < slice.rows; ++row) attend<1>(slice, row, k, v);
}

}  // namespace plait::attention::PLAIT_ISA
