// The gated delta rule, stated once for every kernel and for the CPU. With S as [V, K]:
//
//   S = S * alpha;  u = beta * (v - S . k);  S += u * k^T;  o = S . (scale * q)
//
// alpha is one number to a head, or for KDA one to each key channel.
#pragma once

#include "core/activations.h"
#include "core/view.h"

namespace plait::delta {

/// Which gates the call has, and in what form.
struct GateForm {
  DType decay, A_log, dt_bias, beta;  ///< An absent tensor has DType::none.
  bool per_channel;
  bool linear;     ///< The decay is given as alpha itself.
  bool raw_decay;  ///< It is given as `a`. With neither, it is log alpha.
  bool bounded;    ///< KDA's sigmoid takes the place of the softplus.
  bool raw_beta;
  bool l2_norm;

  PLAIT_FIELDS(decay, A_log, dt_bias, beta, per_channel, linear, raw_decay, bounded, raw_beta,
               l2_norm)
};

struct Gates {
  View<4> decay;  ///< [sequence, token, head, key channel]
  View<3> beta;
  View<2> dt_bias;
  View<1> A_log;
  i64 group_gap;  ///< Bytes between one key head's `decay` or `beta` and the next one's.
  float lower_bound, beta_scale, scale;

  /// Absent tensors read as zero.
  PLAIT_INLINE float log_alpha(GateForm form, float given, float A_log, float dt_bias) const {
    if (form.linear) return log_2(given) / log2_e;
    if (!form.raw_decay) return given;
    const float rate = exponential(A_log);
    return form.bounded ? lower_bound * sigmoid(rate * (given + dt_bias))
                        : -rate * softplus(given + dt_bias);
  }

  PLAIT_INLINE float alpha(GateForm form, float given, float A_log, float dt_bias) const {
    return form.linear ? given : exponential(log_alpha(form, given, A_log, dt_bias));
  }

  /// alpha - 1. Rounding an alpha near 1 errs the same way at every token, which adds up over a
  /// long sequence; its distance from 1 keeps all its digits.
  PLAIT_INLINE float alpha_minus_1(GateForm form, float given, float A_log, float dt_bias) const {
    return form.linear ? given - 1 : expm1f(log_alpha(form, given, A_log, dt_bias));
  }

  PLAIT_INLINE float beta_of(GateForm form, float given) const {
    if (form.beta == DType::none) return 1;
    return form.raw_beta ? beta_scale * sigmoid(given) : given;
  }
};

/// What q or k is multiplied by, given the sum of its squares.
PLAIT_INLINE float unit_scale(GateForm form, float squares) {
  return form.l2_norm ? inverse_root(squares + 1e-6F) : 1;
}

}  // namespace plait::delta
