// From stored queries to logits, for both kernels: converting a row of q to the tensor cores'
// operand type, and scaling and capping its products.
#pragma once

#include "device/numbers.cuh"
#include "device/reduce.cuh"
#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

/// Eight elements from the start of a chunk, as four words with a pair at the bottom of each.
template <DType dtype>
PLAIT_INLINE void unpack_pairs(const Chunk& chunk, u32* pairs) {
  constexpr int size = size_of(dtype);
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[j] = chunk.word[j * size / 2] >> j * size % 2 * 16;
}

/// bf16 has fewer digits than fp16 but more range. This power of 2 takes a row's largest element to
/// 2^14 or so, where fp16 holds exactly all that is within 2^-31 of it. Four lanes share the row.
template <Config c, int count>
PLAIT_INLINE float range_factor(const u32 (&pairs)[count]) {
  if constexpr (c.query == DType::bfloat16 && c.operand() == DType::float16) {
    u32 largest[2] = {};
#pragma unroll
    for (int i = 0; i < count; ++i) largest[i % 2] = max_magnitudes(largest[i % 2], pairs[i]);
    const u32 pair = max_magnitudes(largest[0], largest[1]);
    const float mine = fmaxf(fmaxf(widen<c.query>(pair, 0), widen<c.query>(pair, 1)), 0x1p-40F);
    return float_of(((2 * 127 + 14U) << 23) - (bits_of(team_max<4>(mine)) & 0x7f800000U));
  }
  return 1;
}

/// Four pairs, times `factor`.
template <Config c>
PLAIT_INLINE Chunk to_operand(const u32* pairs, float factor) {
  Chunk eight;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    eight.word[j] = narrow<c.operand()>(widen<c.query>(pairs[j], 0) * factor,
                                        widen<c.query>(pairs[j], 1) * factor);
  }
  return eight;
}

/// What turns a row's products into logits, once it has taken its `range_factor` and the sign of
/// `scale`.
PLAIT_INLINE float logit_scale_of(float scale, float range_factor) {
  return fmaxf(quotient(fabsf(scale), range_factor), 0x1p-120F);
}

/// The capped logit's tanh; or with a large cap, the capped logit.
template <Config c>
PLAIT_INLINE float capped(const Params& p, float logit) {
  const float tanh_scale = quotient(2 * log2_e, p.soft_cap);
  const float tanh = 1 - quotient(2, power_of_2(logit * tanh_scale) + 1);
  if constexpr (c.large_cap) {
    const float y = logit * tanh_scale * (0.5F / log2_e);
    const float small = cap_small_logit(logit, y, [](float a, float b) { return quotient(a, b); });
    return fabsf(y) < 1 ? small : tanh * p.soft_cap;
  }
  return tanh;
}

/// What turns a product, or what `capped` made of it, into a logit in base 2.
template <Config c>
PLAIT_INLINE float log2_scale_of(const Params& p, float logit_scale) {
  if (c.large_cap) return log2_e;
  return (c.capped ? p.soft_cap : logit_scale) * log2_e;
}

}  // namespace plait::attention
