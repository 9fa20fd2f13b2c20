#include "cpu/simd.h"
#include "ops/attention/select_runs/cpu_scores.h"

namespace plait::selection::PLAIT_ISA {
namespace {

using cpu::Floats;

constexpr int keys = CpuScores::keys;
using Keys = Floats[attention::max_head_dim / 8][keys];

template <DType dtype>
PLAIT_INLINE void widen(const CpuScores& work, Keys& to) {
  for (int key = 0; key < keys; ++key) {
    for (i64 i = 0; i < work.head_dim / 8; ++i) {
      to[i][key] = work.k[key] == nullptr
                       ? Floats{}
                       : cpu::load_eight<dtype>(work.k[key] + 8 * i * size_of(dtype));
    }
  }
}

}  // namespace

void score_keys(const CpuScores& work) {
  Keys k;
  if (work.dtype == DType::bfloat16) widen<DType::bfloat16>(work, k);
  if (work.dtype == DType::float16) widen<DType::float16>(work, k);
  if (work.dtype == DType::float8_e4m3fn) widen<DType::float8_e4m3fn>(work, k);
  const float* q = work.q;
  for (int token = 0; token < work.tokens; ++token) {
    Floats scores{};
    for (int head = 0; head < work.heads; ++head) {
      Floats sums[keys] = {};
      for (int i = 0; i < work.head_dim / 8; ++i, q += 8) {
#pragma GCC unroll 8
        for (int key = 0; key < keys; ++key) sums[key] += cpu::load<Floats>(q) * k[i][key];
      }
      Floats products{};
#pragma GCC unroll 8
      for (int key = 0; key < keys; ++key) products[key] = cpu::sum(sums[key]);
      scores += products > 0.0F ? products : Floats{};
    }
    cpu::store(work.scores + token * work.token_stride, scores);
  }
}

}  // namespace plait::selection::PLAIT_ISA
