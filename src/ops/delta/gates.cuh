// The loads that one decay needs.
#pragma once

#include "device/memory.cuh"
#include "ops/delta/recurrence.h"

namespace plait::delta {

/// It loads as a Pending does.
template <GateForm form>
struct PendingDecay {
  Pending<form.decay> given;
  Pending<form.A_log> A_log;
  Pending<form.dt_bias> dt_bias;

  /// `address` is in `gates.decay`.
  PLAIT_INLINE void set_addresses(const Gates& gates, const char* address, int head, int channel) {
    given = {address};
    A_log = {gates.A_log.at(head)};
    dt_bias = {gates.dt_bias.at(head, channel)};
  }

  PLAIT_INLINE void prefetch() {
    given.prefetch();
    A_log.prefetch();
    dt_bias.prefetch();
  }

  PLAIT_INLINE void fetch() {
    given.fetch();
    A_log.fetch();
    dt_bias.fetch();
  }

  PLAIT_INLINE float log_alpha(const Gates& gates) const {
    return gates.log_alpha(form, given.value(), A_log.value(), dt_bias.value());
  }
  PLAIT_INLINE float alpha_minus_1(const Gates& gates) const {
    return gates.alpha_minus_1(form, given.value(), A_log.value(), dt_bias.value());
  }
  PLAIT_INLINE float alpha(const Gates& gates) const {
    return gates.alpha(form, given.value(), A_log.value(), dt_bias.value());
  }
};

}  // namespace plait::delta
