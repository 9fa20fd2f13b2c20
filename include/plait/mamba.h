// The Mamba family. Each operation's page in docs/ gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/conv.h"
#include "plait/norm.h"
#include "plait/plan.h"
#include "plait/sequences.h"
#include "plait/tensor.h"

namespace plait {

/// `...` stands for [batch], for [batch, T], or with `cu_seqlens` for [tokens].
/// With a state of rank 3, no tensor has a heads or a groups axis.
struct SelectiveStateUpdateArgs {
  Tensor state;                     ///< [slots, heads, head_dim, dstate], updated in place
  Tensor x;                         ///< [..., heads, head_dim]
  Tensor dt;                        ///< [..., heads, head_dim]
  Tensor A;                         ///< [heads, head_dim, dstate]
  Tensor B;                         ///< [..., groups, dstate]
  Tensor C;                         ///< [..., groups, dstate]
  std::optional<Tensor> D{};        ///< [heads, head_dim]
  std::optional<Tensor> z{};        ///< like x
  std::optional<Tensor> dt_bias{};  ///< [heads, head_dim]
  bool dt_softplus = false;
  std::optional<std::pair<double, double>> dt_limit{};
  Tensor out;  ///< like x, and may be x
  StepOptions step{};
  StateStorage storage{};
  std::string_view algorithm = "auto";
};

/// One decode step, or up to 16 draft tokens per sequence. Asynchronous on a GPU.
void selective_state_update(const SelectiveStateUpdateArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const SelectiveStateUpdateArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any batch size, number of tokens
/// and alignment, and returns their names.
std::vector<std::string> precompile(const SelectiveStateUpdateArgs& args,
                                    const std::optional<Target>& target = {});

/// `...` is as for the decode step.
struct Mamba2LayerStepArgs {
  Tensor state;       ///< [slots, heads, head_dim, dstate], updated in place
  Tensor conv_state;  ///< [slots, channels of x, B and C, columns], likewise
  Tensor projection;  ///< [..., width]: z if there is a gate, then x, B, C and dt
  ConvFilter conv;
  Tensor A;                         ///< [heads]
  std::optional<Tensor> D{};        ///< [heads] or [heads, head_dim]
  std::optional<Tensor> dt_bias{};  ///< [heads]
  bool dt_softplus = false;
  std::optional<std::pair<double, double>> dt_limit{};
  OutputNorm norm{};                              ///< Its weight is [heads * head_dim]
  std::optional<std::int64_t> norm_group_size{};  ///< by default the channels of a group of heads
  Tensor out;                                     ///< [..., heads * head_dim]
  StepOptions step{};
  StateStorage storage{};
  std::optional<Tensor> intermediate_conv_windows{};  ///< [rows, steps, channels, history]
  std::string_view algorithm = "auto";
};

/// A layer's convolution, decode step and gated norm. Asynchronous on a GPU.
void mamba2_layer_step(const Mamba2LayerStepArgs& args, Stream stream = nullptr);
Plan explain(const Mamba2LayerStepArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const Mamba2LayerStepArgs& args,
                                    const std::optional<Target>& target = {});

struct SsdPrefillArgs {
  Tensor x;                         ///< [tokens, heads, head_dim]
  Tensor dt;                        ///< [tokens, heads]
  Tensor A;                         ///< [heads]
  Tensor B;                         ///< [tokens, groups, dstate]
  Tensor C;                         ///< [tokens, groups, dstate]
  std::optional<Tensor> D{};        ///< [heads] or [heads, head_dim]
  std::optional<Tensor> z{};        ///< like x
  std::optional<Tensor> dt_bias{};  ///< [heads]
  bool dt_softplus = false;
  std::optional<std::pair<double, double>> dt_limit{};
  PrefillOptions prefill{};           ///< Its states are [slots, heads, head_dim, dstate]
  Tensor out;                         ///< like x, and may be x
  std::optional<Tensor> workspace{};  ///< uint8 [at least the plan's workspace_bytes]
  std::string_view algorithm = "auto";
};

/// The Mamba-2 recurrence over packed sequences. Asynchronous on a GPU.
void ssd_prefill(const SsdPrefillArgs& args, Stream stream = nullptr);

/// As for the decode step. `args.workspace` may be absent.
Plan explain(const SsdPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SsdPrefillArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
