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
    return factor_ * base_2_softplus(x);
  }

  // log2(1 + 2^x), to 2^-11 of itself: the lesser of two upper bounds, of which the linear one
  // keeps the digits of small values. A polynomial's products would hold up the scanners, which
  // share these warps' schedulers.
  static PLAIT_INLINE float base_2_softplus(float x) {
    const float power = power_of_2(x);
    const float sum = power + (1 + 0x1p-22F);  // That is more than it and lg2 can round down.
    // Above 24, where the power could overflow, the result rounds to x.
    asm("{ .reg .pred p; setp.leu.f32 p, %0, 24.0; @p lg2.approx.ftz.f32 %0, %1; }"
        : "+f"(x)
        : "f"(sum));
    return fminf(x, power * log2_e);
  }

  float slope_, factor_;
};

}  // namespace plait::delta_prefill
