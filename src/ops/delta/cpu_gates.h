// A token's gates, and the norms of its q and k, on the CPU.
#pragma once

#include <array>
#include <numeric>

#include "cpu/numbers.h"
#include "ops/common/step/params.h"
#include "ops/delta/recurrence.h"

namespace plait::delta {

struct CpuGates {
  const GateForm& form;
  const Gates& gates;
  int key_dim, heads_per_group;

  /// Sets one decay, or `key_dim` if they are per channel, as alpha - 1 if `less_one`.
  /// Returns beta.
  float read(int sequence, i64 token, int head, float* alpha, bool less_one = false) const {
    const i64 gap = head / heads_per_group * gates.group_gap;
    const int count = form.per_channel ? key_dim : 1;
    std::array<float, step::max_dstate> bias;
    cpu::widen(form.decay, gates.decay.at(sequence, token, head) + gap, gates.decay.stride[3],
               count, alpha);
    cpu::widen(form.dt_bias, gates.dt_bias.at(head), gates.dt_bias.stride[1], count, bias.data());
    const float A_log = cpu::read(form.A_log, gates.A_log.at(head));
    for (int n = 0; n < count; ++n) {
      alpha[n] = less_one ? gates.alpha_minus_1(form, alpha[n], A_log, bias[n])
                          : gates.alpha(form, alpha[n], A_log, bias[n]);
    }
    return gates.beta_of(form, cpu::read(form.beta, gates.beta.at(sequence, token, head) + gap));
  }

  /// Returns the scale of k.
  float normalise(float* k, float* q) const {
    const auto scale_by = [&](float* vector, float scale) {
      std::array<float, 8> squares{};
      const int whole = key_dim / 8 * 8;
      for (int n = 0; n < whole; n += 8) {
        for (int i = 0; i < 8; ++i) squares[i] += vector[n + i] * vector[n + i];
      }
      for (int n = whole; n < key_dim; ++n) squares[n - whole] += vector[n] * vector[n];
      const float factor = scale * unit_scale(form, std::reduce(squares.begin(), squares.end()));
      for (int n = 0; n < key_dim; ++n) vector[n] *= factor;
      return factor;
    };
    scale_by(q, gates.scale);
    return scale_by(k, 1);
  }
};

}  // namespace plait::delta
