// One channel of the convolution, in one thread's registers.
#pragma once

#include "device/memory.cuh"
#include "ops/conv/protocol.h"

namespace plait::conv {

/// `weight(i)` and `input(i)` count from the oldest. Every kernel sums in this order.
template <Config c, class Weight, class Input>
PLAIT_INLINE float convolve(float bias, Weight weight, Input input) {
  float sum = bias;
#pragma unroll
  for (int i = 0; i < c.width; ++i) sum = fmaf(weight(i), input(i), sum);
  return c.silu ? silu(sum) : sum;
}

/// The latest inputs, oldest first.
template <Config c>
struct History {
  float value[c.history];

  PLAIT_INLINE void push(float x) {
#pragma unroll
    for (int i = 0; i + 1 < c.history; ++i) value[i] = value[i + 1];
    value[c.history - 1] = x;
  }

  PLAIT_INLINE void store(char* to, i64 stride) const {
#pragma unroll
    for (int i = 0; i < c.history; ++i) store_float<c.kept>(to + i * stride, value[i]);
  }
};

/// A History on its way in. It is zero if it is never fetched.
template <Config c>
struct PendingHistory {
  u32 bits[c.history] = {};

  PLAIT_INLINE void fetch(const char* from, i64 stride) {
#pragma unroll
    for (int i = 0; i < c.history; ++i) bits[i] = load_bits<c.read>(from + i * stride);
  }

  PLAIT_INLINE History<c> value() const {
    History<c> history;
#pragma unroll
    for (int i = 0; i < c.history; ++i) history.value[i] = widen<c.read>(pin_register(bits[i]));
    return history;
  }
};

/// A channel's weights and bias, which load as a Pending does.
template <Config c>
class Taps {
 public:
  PLAIT_INLINE void set_addresses(const Filter& filter, int channel) {
    first_ = {filter.weight.at(channel)};
    bias_ = {filter.bias.at(channel)};
  }

  PLAIT_INLINE void prefetch() {
    first_.prefetch();
    bias_.prefetch();
  }

  PLAIT_INLINE void fetch() {
#pragma unroll
    for (int i = 0; i < c.width; ++i)
      bits_[i] = load_bits<c.weight>(first_.address + i64{i} * size_of(c.weight));
    bias_.fetch();
  }

  PLAIT_INLINE float weight(int i) const { return widen<c.weight>(pin_register(bits_[i])); }
  PLAIT_INLINE float bias() const { return bias_.value(); }

  /// The output for `x`, which follows `past`.
  PLAIT_INLINE float operator()(const History<c>& past, float x) const {
    return convolve<c>(
        bias(), [&](int i) { return weight(i); },
        [&](int i) { return i + 1 < c.width ? past.value[c.history - (c.width - 1) + i] : x; });
  }

 private:
  Pending<c.weight> first_;
  Pending<c.bias> bias_;
  u32 bits_[c.width];
};

/// A sequence's inputs in one channel of a decode step, past and new. The new ones load as a
/// Pending does.
template <auto s, Config c>
class Channel {
 public:
  PLAIT_INLINE void set_addresses(const char* first, i64 token_stride, int count) {
    first_ = first;
    stride_ = token_stride;
    count_ = count;
  }

  PLAIT_INLINE void prefetch() {
    first_ = pin_register(first_);
    for_tokens([&](int t) { prefetch_line(first_ + t * stride_); });
  }

  PLAIT_INLINE void fetch() {
    for_tokens([&](int t) { x_[t] = load_bits<c.input>(first_ + t * stride_); });
  }

  PLAIT_INLINE void fetch_past(const Pool& pool, const Source& source, int channel) {
    const char* window = source.window + channel * pool.state.stride[1];
#pragma unroll
    for (int i = 0; i < c.history; ++i)
      past_.bits[i] =
          load_bits<c.read>(window + source.column(s, c.history, i) * pool.state.stride[2]);
  }

  /// Calls `visit(token, the history before it, its input)` for each token. If `keeps`, stores the
  /// windows too.
  template <bool keeps, class Visit>
  PLAIT_INLINE void walk(const step::Routing& p, const Pool& pool, const Source& source,
                         const Targets& targets, int channel, Visit visit) const {
    char* state = keeps ? targets.state(s, p, pool, source.slot) : nullptr;
    char* windows = keeps ? targets.windows(s, p, pool, source.slot) : nullptr;
    const History<c> past = past_.value();
    History<c> history = past;
    for_tokens([&](int t) {
      if (s.tree && targets.parent(s, t) != t - 1) history = replay(past, targets, t);
      visit(t, history, x(t));
      history.push(x(t));
      if (s.snapshots && windows != nullptr) {
        const i64* stride = pool.windows.stride;
        history.store(windows + t * stride[1] + channel * stride[2], stride[3]);
      }
    });
    if (state == nullptr) return;

    const bool plain = Targets::is_plain(s, pool, state, source.slot, count_);
    state += channel * pool.state.stride[1];
    const i64 stride = pool.state.stride[2];
    if (plain) return history.store(state, stride);
#pragma unroll
    for (int i = 1; i < c.history; ++i) {
      if (count_ > 0) store_float<c.kept>(state + (i - 1) * stride, past.value[i]);
    }
    for_tokens([&](int t) { store_float<c.kept>(state + (c.history - 1 + t) * stride, x(t)); });
  }

 private:
  template <class Visit>
  PLAIT_INLINE void for_tokens(Visit visit) const {
#pragma unroll
    for (int t = 0; t < s.tokens; ++t) {
      if (t < count_) visit(t);
    }
  }

  PLAIT_INLINE float x(int token) const { return widen<c.input>(pin_register(x_[token])); }

  // The history before `token`, along its ancestors.
  PLAIT_INLINE History<c> replay(History<c> history, const Targets& targets, int token) const {
    u32 ancestors = 0;
#pragma unroll 1
    for (int t = targets.parent(s, token); t >= 0; t = targets.parent(s, t)) ancestors |= 1U << t;
#pragma unroll
    for (int t = 0; t < s.tokens; ++t) {
      if (t < token && (ancestors >> t & 1) != 0) history.push(widen<c.input>(x_[t]));
    }
    return history;
  }

  const char* first_;
  i64 stride_;
  int count_;
  u32 x_[s.tokens];
  PendingHistory<c> past_;
};

}  // namespace plait::conv
