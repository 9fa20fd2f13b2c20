// The gates of a step with a log (logged.cuh), and the products of their decays.
#pragma once

#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

/// Half a warp takes a head, and a lane an entry and a token. The last warps come first, as the
/// first have the convolution.
template <auto c>
class HeadGates {
 public:
  PLAIT_INLINE void fetch_weights(const Block<c>& b) {
    if (c.per_channel || head() >= c.block_heads) return;
    A_.fetch(b.p.weights.A.at(b.layer_head(head())));
    bias_.fetch(b.p.weights.dt_bias.at(b.layer_head(head())));
  }

  PLAIT_INLINE void fetch_log(const Block<c>& b) {
    if (!c.per_channel && head() < c.block_heads && index() < b.cursor.count)
      logged_.fetch(b.entry(index(), b.gate_at(head())));
  }

  PLAIT_INLINE void fetch_tokens(const Block<c>& b) {
    if (head() >= c.block_heads || !b.has_token(index())) return;
    if (!c.per_channel) a_.fetch(b.input(b.p.inputs.decay, index(), b.first_head + head()));
    if (c.delta_rule) b_.fetch(b.input(b.p.inputs.beta, index(), b.first_head + head()));
  }

  PLAIT_INLINE void run(const Block<c>& b) {
    if (2 * (c.warps - 1 - uniform_warp_id()) >= c.block_heads) return;
    const bool writes = head() < c.block_heads;
    auto& gates = b.shared.gates[writes ? head() : 0];
    A_.pin(), bias_.pin(), a_.pin(), b_.pin(), logged_.pin();

    float onward = !c.per_channel && index() < b.cursor.count ? logged_[0] : 1;
    float later = 1;
    if constexpr (!c.per_channel) {
#pragma unroll
      for (int distance = 1; distance < most_entries; distance *= 2)
        onward *= from_later_entry(onward, distance);
      later = from_later_entry(onward, 1);
    }
    if (writes) gates.later[index()] = c.delta_rule ? later : later * logged_[words - 1];
    if (writes && index() == 0) gates.total = onward;

    const Gate gate = Gate::of(c, b.p.weights, a_[0], b_[0], A_[0], bias_[0]);
    const bool has_token = writes && b.has_token(index());
    const u32 path = b.drafts.path(c.tree, has_token ? index() : 0);
    float decay = 1;
#pragma unroll
    for (int from = c.per_channel ? -1 : c.tokens - 1; from >= 0; --from) {
      const float weight = c.delta_rule ? decay : decay * of_token(gate.rate, from);
      if (has_token) gates.between[index()][from] = weight;
      const float decayed = decay * of_token(gate.decay, from);
      if ((path >> from & 1) != 0) decay = decayed;
    }
    if (!has_token) return;
    gates.path[index()] = decay;
    gates.rate[index()] = gate.rate;
    if (!c.per_channel && b.first_channel == 0) {
      Floats<words> kept;
      kept.word[words - 1] = bits_of(gate.rate);
      kept.word[0] = bits_of(gate.decay);
      kept.store(b.appended(index(), b.gate_at(head())));
    }
  }

 private:
  static constexpr int words = c.delta_rule ? 1 : 2;

  static PLAIT_INLINE u32 head() { return (c.threads() - 1 - threadIdx.x) / most_entries; }
  static PLAIT_INLINE int index() { return static_cast<int>(threadIdx.x % most_entries); }

  static PLAIT_INLINE float from_later_entry(float value, int distance) {
    const float found = __shfl_down_sync(whole_warp, value, distance, most_entries);
    return index() + distance < most_entries ? found : 1;
  }
  static PLAIT_INLINE float of_token(float value, int token) {
    return c.tokens == 1 ? value : __shfl_sync(whole_warp, value, token, most_tokens);
  }

  Elements<c.A, 1> A_;
  Elements<c.dt_bias, 1> bias_;
  Elements<c.input, 1> a_, b_;
  Floats<words> logged_;
};

/// KDA's decays. A thread takes a channel.
template <auto c>
class ChannelGates {
 public:
  PLAIT_INLINE void fetch_weights(const Block<c>& b) {
    if (c.per_channel) A_.fetch(b.p.weights.A.at(b.layer_head(0)));
    for_channels([&](int turn, int n) {
      if (exists(n))
        bias_[turn].fetch(b.p.weights.dt_bias.at(b.layer_head(0), static_cast<u32>(n)));
    });
  }

  PLAIT_INLINE void fetch_tokens(const Block<c>& b) {
    for_channels([&](int turn, int n) {
#pragma unroll
      for (int t = 0; t < c.tokens; ++t) {
        if (exists(n) && b.has_token(t))
          a_[turn][t].fetch(b.input(b.p.inputs.decay, t, b.first_head * c.dstate + n));
      }
    });
  }

  PLAIT_INLINE void run(const Block<c>& b) {
    constexpr DType dtype = c.log_decay_dtype();
    for_channels([&](int turn, int n) {
      A_.pin(), bias_[turn].pin();
#pragma unroll
      for (int t = 0; t < c.tokens; ++t) {
        if (!b.has_token(t)) break;
        a_[turn][t].pin();
        const float exact = log_decay(c, b.p.weights, a_[turn][t][0], A_[0], bias_[turn][0]);
        const auto kept = Elements<dtype, 1>::of({exists(n) ? exact : 0});
        if (b.first_channel == 0) kept.store(b.appended(t, b.gate_at(0) + n * size_of(dtype)));
        b.shared.decays[t][n] = power_of_2(kept[0]);
      }
    });
  }

 private:
  static constexpr int turns = ceil_div(c.columns(), c.threads());

  static PLAIT_INLINE bool exists(int n) { return c.dstate == c.columns() || n < c.dstate; }

  template <class Visit>
  static PLAIT_INLINE void for_channels(Visit visit) {
    constexpr int count = c.per_channel ? c.columns() : 0;
    for_turns<count, c.threads()>(c.threads() - 1 - thread_id(), visit);
  }

  Elements<c.A, 1> A_;
  Elements<c.dt_bias, 1> bias_[turns];
  Elements<c.input, 1> a_[turns][c.tokens];
};

}  // namespace plait::pool::step
