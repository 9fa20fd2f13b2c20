// Written by `python -m api` from api/operations. Edit those, not this.
//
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

/// The convolution's weights and options.
struct ConvFilter {
  /// `[channels, conv width]`, oldest input first.
  Tensor weight;
  /// `[channels]`.
  std::optional<Tensor> bias{};
  /// "silu", or none.
  std::optional<std::string_view> activation{};
  /// How many of a convolution state's first columns are past inputs. By default one fewer than the
  /// width.
  std::optional<std::int64_t> history{};
};

struct CausalConv1dUpdateArgs {
  /// `[batch, channels]`, `[batch, channels, T]`, or with `cu_seqlens` `[tokens, channels]`.
  Tensor x;
  /// `[slots, channels, columns]`, updated in place.
  Tensor conv_state;
  ConvFilter filter;
  /// Shaped like `x`, and may be `x`. Python allocates it if it is absent.
  Tensor out;
  /// A table of slots is read at column 0.
  StepOptions step{};
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
};

/// One step of the convolution, or up to 16 draft tokens per sequence.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
void causal_conv1d_update(const CausalConv1dUpdateArgs& args, Stream stream = nullptr);
Plan explain(const CausalConv1dUpdateArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CausalConv1dUpdateArgs& args,
                                    const std::optional<Target>& target = {});

struct CausalConv1dPrefillArgs {
  /// `[tokens, channels]`, or without `query_start_loc` also `[sequences, length, channels]`.
  Tensor x;
  ConvFilter filter;
  /// A state is `[channels, columns]`.
  PrefillOptions prefill{};
  /// Shaped like `x`, and may be `x`. Python allocates it if it is absent.
  Tensor out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto", or "tiled" on a GPU and "simple" on the CPU.
  std::string_view algorithm = "auto";
};

/// The convolution of `causal_conv1d_update` over sequences of any length.
void causal_conv1d_prefill(const CausalConv1dPrefillArgs& args, Stream stream = nullptr);
Plan explain(const CausalConv1dPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const CausalConv1dPrefillArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
