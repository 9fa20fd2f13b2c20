// The logarithms of KDA's decays, as operands for the tensor cores that sum them (kda_prepare.cuh).
//
// They are rounded to fp16. That changes each by 2^-11 of itself, and so any product of decays by
// under 2^-12 in all.
#pragma once

#include "device/elements.cuh"
#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

/// Base-2 logarithms are this many times too large, which keeps small ones' digits in fp16.
inline constexpr float log_scale = 1024;

/// What each channel adds to its gate. Of every 16 channels, i and i + 8 are side by side.
template <auto c>
struct GateOffsets {
  alignas(8) float value[c.panels() * tile_size];
};

/// Of one head.
template <auto c>
class LogDecays {
 public:
  PLAIT_INLINE LogDecays(const delta::Gates& gates, u32 head) {
    const float rate = exponential(load_float<c.gates.A_log>(gates.A_log.at(head)));
    slope_ = c.gates.bounded ? -rate * log2_e : log2_e;
    factor_ = c.gates.bounded
                  ? reciprocal(clamped(gates.lower_bound, -1e30F, -1e-30F) * (log2_e * log_scale))
                  : -rate * log_scale;
  }

  /// By all preparers together.
  PLAIT_INLINE void find_offsets(GateOffsets<c>& to, const delta::Gates& gates, u32 head) const {
    if constexpr (c.gates.dt_bias != DType::none) {
      constexpr int threads = c.threads() - warpgroup_size * c.units;
      for (int n = thread_id() % threads; n < c.panels() * tile_size; n += threads) {
        const float bias =
            n < c.dstate ? load_float<c.gates.dt_bias>(gates.dt_bias.at(head, n)) : 0;
        to.value[n / 16 * 16 + n % 8 * 2 + n / 8 % 2] = slope_ * bias;
      }
      sync_threads<1, threads>();
    }
  }

  /// Two of a channel's, as one word.
  PLAIT_INLINE u32 pair(float first, float second, float offset) const {
    constexpr float least = least_log2_decay * log_scale;
    u32 word = narrow<DType::float16>(unclamped(first, offset), unclamped(second, offset));
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(word) : "r"(narrow<DType::float16>(least, least)));
    return word;
  }

 private:
  static PLAIT_INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  PLAIT_INLINE float unclamped(float given, float offset) const {
    if (c.gates.linear) return log_2(given) * log_scale;
    if (!c.gates.raw_decay) return given * (log2_e * log_scale);
    const float x = fmaf(given, slope_, offset);
    if (c.gates.bounded) return reciprocal(fmaf(power_of_2(x), factor_, factor_));
    // log2(1 + power) / power, to 6e-5 of itself.
    constexpr float terms[] = {1.4426133F, -0.71698835F, 0.44190141F, -0.22712189F, 0.0596522F};
    const float power = power_of_2(-fabsf(x));
    float ratio = terms[4];
#pragma unroll
    for (int i = 3; i >= 0; --i) ratio = fmaf(ratio, power, terms[i]);
    return factor_ * fmaf(ratio, power, fmaxf(x, 0));
  }

  float slope_, factor_;
};

}  // namespace plait::delta_prefill
