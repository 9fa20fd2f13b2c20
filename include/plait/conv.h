// The short causal convolution. docs/causal_conv1d.md gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/sequences.h"
#include "plait/tensor.h"

namespace plait {

struct ConvFilter {
  Tensor weight;                                 ///< [channels, width]
  std::optional<Tensor> bias{};                  ///< [channels]
  std::optional<std::string_view> activation{};  ///< "silu", or none
  std::optional<std::int64_t> history{};  ///< columns of a state that are past inputs; width - 1
};

struct CausalConv1dUpdateArgs {
  Tensor x;  ///< [batch, channels], [batch, channels, T], or with cu_seqlens [tokens, channels]
  Tensor conv_state;  ///< [slots, channels, columns], updated in place
  ConvFilter filter;
  Tensor out;  ///< like x, and may be x
  StepOptions step{};
};

/// One decode step, or up to 16 draft tokens per sequence. Asynchronous on a GPU.
void causal_conv1d_update(const CausalConv1dUpdateArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const CausalConv1dUpdateArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any batch size, number of tokens
/// and alignment, and returns their names.
std::vector<std::string> precompile(const CausalConv1dUpdateArgs& args,
                                    const std::optional<Target>& target = {});

struct CausalConv1dPrefillArgs {
  Tensor x;  ///< [tokens, channels] or [sequences, length, channels]
  ConvFilter filter;
  PrefillOptions prefill{};           ///< Its states are [slots, channels, columns]
  Tensor out;                         ///< like x, and may be x
  std::optional<Tensor> workspace{};  ///< uint8 [at least the plan's workspace_bytes]
};

/// The convolution over packed sequences. Asynchronous on a GPU.
void causal_conv1d_prefill(const CausalConv1dPrefillArgs& args, Stream stream = nullptr);
Plan explain(const CausalConv1dPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CausalConv1dPrefillArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
