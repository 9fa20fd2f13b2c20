// Written by `python -m api` from api/operations. Edit those, not this.
//
// Gated DeltaNet and KDA. Each operation's page in docs/ gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/conv.h"
#include "plait/norm.h"
#include "plait/plan.h"
#include "plait/sequences.h"
#include "plait/tensor.h"

namespace plait {

/// `...` stands for the leading axes of v. The decay is one of `alpha`, `log_alpha` and `a`, and
/// the write strength one of `beta` and `b`.
struct DeltaRuleGates {
  /// `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
  std::optional<Tensor> alpha{};
  /// In place of `alpha`.
  std::optional<Tensor> log_alpha{};
  /// In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
  std::optional<Tensor> a{};
  /// `[heads]`.
  std::optional<Tensor> A_log{};
  /// `[heads]`, or for KDA also `[heads, key_dim]`.
  std::optional<Tensor> dt_bias{};
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  std::optional<double> lower_bound{};
  /// `[..., heads]`. By default 1.
  std::optional<Tensor> beta{};
  /// In place of `beta`, which is then `beta_scale * sigmoid(b)`.
  std::optional<Tensor> b{};
  /// Multiplies `sigmoid(b)`.
  double beta_scale = 1.0;
  /// Of q. By default `key_dim ** -0.5`.
  std::optional<double> scale{};
  /// Divides q and k by the root of 1e-6 plus their sum of squares.
  bool use_qk_l2norm = false;
};

struct GatedDeltaRuleUpdateArgs {
  /// `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes may be the
  /// contiguous one.
  Tensor state;
  /// `[..., key_heads, key_dim]`.
  Tensor q;
  /// Shaped like `q`.
  Tensor k;
  /// `[..., heads, value_dim]`.
  Tensor v;
  DeltaRuleGates gates{};
  /// Shaped like `v`, and may be `v`. Python allocates it if it is absent.
  Tensor out;
  StepOptions step{};
  StateStorage storage{};
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
};

/// One decode step, or up to 16 draft tokens per sequence.
///
/// For each token and value head, in fp32:
///
///     S = S * alpha
///     S += beta * (v - S @ k) * k.T
///     o = S @ (scale * q)
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
void gated_delta_rule_update(const GatedDeltaRuleUpdateArgs& args, Stream stream = nullptr);
Plan explain(const GatedDeltaRuleUpdateArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedDeltaRuleUpdateArgs& args,
                                    const std::optional<Target>& target = {});

struct GatedDeltaRulePrefillArgs {
  /// `[tokens, key_heads, key_dim]`.
  Tensor q;
  /// Shaped like `q`.
  Tensor k;
  /// `[tokens, heads, value_dim]`.
  Tensor v;
  DeltaRuleGates gates{};
  /// A state is `[heads, value_dim, key_dim]`, contiguous along either of the last two.
  PrefillOptions prefill{};
  /// Shaped like `v`, and may be `v`. Python allocates it if it is absent.
  Tensor out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto", "wgmma", "mma" or "sequential".
  std::string_view algorithm = "auto";
  /// With `query_start_loc`, the most tokens that a sequence has. It only decides whether long ones
  /// are cut along time, so a wrong value costs speed alone.
  std::optional<std::int64_t> max_query_len{};
};

/// The recurrence of `gated_delta_rule_update` over packed sequences.
///
/// Below, `...` is `tokens`. KDA has no "wgmma" algorithm.
void gated_delta_rule_prefill(const GatedDeltaRulePrefillArgs& args, Stream stream = nullptr);
Plan explain(const GatedDeltaRulePrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedDeltaRulePrefillArgs& args,
                                    const std::optional<Target>& target = {});

struct GatedDeltaRuleLayerStepArgs {
  /// `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes may be the
  /// contiguous one.
  Tensor state;
  /// `[slots, channels, columns]`, updated in place. The channels are q, k and v.
  Tensor conv_state;
  /// `[..., width]`, holding q, k, v and, if it has room, z.
  Tensor projection;
  ConvFilter conv;
  /// `[..., 2 * heads]`, holding `b` and `a`.
  std::optional<Tensor> ba{};
  /// `[..., heads * value_dim]`, if it is not in the projection. With neither, there is no gate.
  std::optional<Tensor> z{};
  /// `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next.
  bool interleaved = false;
  DeltaRuleGates gates{};
  OutputNorm norm{};
  /// `[..., heads * value_dim]`. Python allocates it if it is absent.
  Tensor out;
  StepOptions step{};
  StateStorage storage{};
  /// `[rows, steps, channels, conv_history]`; goes with `intermediate_states_buffer`.
  std::optional<Tensor> intermediate_conv_windows{};
  /// "auto", "cluster" or "split".
  std::string_view algorithm = "auto";
};

/// A layer's decode step, between its input and output projections.
///
/// It is `causal_conv1d_update`, `gated_delta_rule_update` and `gated_rms_norm` in one call. `...`
/// is as for `gated_delta_rule_update`.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
void gated_delta_rule_layer_step(const GatedDeltaRuleLayerStepArgs& args, Stream stream = nullptr);
Plan explain(const GatedDeltaRuleLayerStepArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedDeltaRuleLayerStepArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
