// Gated DeltaNet and KDA. Each operation's page in docs/ gives the maths, shapes and limits.
#pragma once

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
/// the write strength one of `beta` and `b`; either is 1 if absent.
struct DeltaRuleGates {
  std::optional<Tensor> alpha{};      ///< [..., heads], or for KDA [..., heads, key_dim]
  std::optional<Tensor> log_alpha{};  ///< likewise
  std::optional<Tensor> a{};          ///< likewise
  std::optional<Tensor> A_log{};      ///< [heads]
  std::optional<Tensor> dt_bias{};    ///< [heads], or for KDA also [heads, key_dim]
  std::optional<double> lower_bound{};
  std::optional<Tensor> beta{};  ///< [..., heads]
  std::optional<Tensor> b{};     ///< likewise
  double beta_scale = 1;
  std::optional<double> scale{};  ///< of q; by default 1 / sqrt(key_dim)
  bool use_qk_l2norm = false;
};

/// `...` stands for [batch], for [batch, T], or with `cu_seqlens` for [tokens].
struct GatedDeltaRuleUpdateArgs {
  Tensor state;  ///< [slots, heads, value_dim, key_dim], updated in place
  Tensor q;      ///< [..., key_heads, key_dim]
  Tensor k;      ///< like q
  Tensor v;      ///< [..., heads, value_dim]
  DeltaRuleGates gates{};
  Tensor out;  ///< like v, and may be v
  StepOptions step{};
  StateStorage storage{};
};

/// One decode step, or up to 16 draft tokens per sequence. Asynchronous on a GPU.
void gated_delta_rule_update(const GatedDeltaRuleUpdateArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const GatedDeltaRuleUpdateArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any batch size, number of tokens
/// and alignment, and returns their names.
std::vector<std::string> precompile(const GatedDeltaRuleUpdateArgs& args,
                                    const std::optional<Target>& target = {});

struct GatedDeltaRulePrefillArgs {
  Tensor q;  ///< [tokens, key_heads, key_dim]
  Tensor k;  ///< like q
  Tensor v;  ///< [tokens, heads, value_dim]
  DeltaRuleGates gates{};
  PrefillOptions prefill{};           ///< Its states are [slots, heads, value_dim, key_dim]
  Tensor out;                         ///< like v, and may be v
  std::optional<Tensor> workspace{};  ///< uint8 [at least the plan's workspace_bytes]
  std::string_view algorithm = "auto";
};

/// The recurrence over packed sequences. Asynchronous on a GPU.
void gated_delta_rule_prefill(const GatedDeltaRulePrefillArgs& args, Stream stream = nullptr);
Plan explain(const GatedDeltaRulePrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedDeltaRulePrefillArgs& args,
                                    const std::optional<Target>& target = {});

struct GatedDeltaRuleLayerStepArgs {
  Tensor state;       ///< [slots, heads, value_dim, key_dim], updated in place
  Tensor conv_state;  ///< [slots, channels of q, k and v, columns], likewise
  Tensor projection;  ///< [..., width]: q, k, v, and z if it has room
  ConvFilter conv;
  std::optional<Tensor> ba{};  ///< [..., 2 * heads], in place of the gates' b and a
  std::optional<Tensor> z{};   ///< [..., heads * value_dim], if it is not in the projection
  bool interleaved = false;    ///< `projection` and `ba` go key head by key head
  DeltaRuleGates gates{};
  OutputNorm norm{};  ///< Its weight is [value_dim]
  Tensor out;         ///< [..., heads * value_dim]
  StepOptions step{};
  StateStorage storage{};
  std::optional<Tensor> intermediate_conv_windows{};  ///< [rows, steps, channels, history]
  std::string_view algorithm = "auto";
};

/// A layer's convolution, decode step and gated norm. Asynchronous on a GPU.
void gated_delta_rule_layer_step(const GatedDeltaRuleLayerStepArgs& args, Stream stream = nullptr);
Plan explain(const GatedDeltaRuleLayerStepArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedDeltaRuleLayerStepArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
