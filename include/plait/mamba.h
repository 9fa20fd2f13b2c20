// Written by `python -m api` from api/operations. Edit those, not this.
//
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

struct SelectiveStateUpdateArgs {
  /// `[slots, heads, head_dim, dstate]`, updated in place.
  Tensor state;
  /// `[..., heads, head_dim]`.
  Tensor x;
  /// Shaped like `x`.
  Tensor dt;
  /// `[heads, head_dim, dstate]`.
  Tensor A;
  /// `[..., groups, dstate]`.
  Tensor B;
  /// Shaped like `B`.
  Tensor C;
  /// `[heads, head_dim]`.
  std::optional<Tensor> D{};
  /// Shaped like `x`.
  std::optional<Tensor> z{};
  /// `[heads, head_dim]`.
  std::optional<Tensor> dt_bias{};
  /// Whether dt goes through a softplus.
  bool dt_softplus = false;
  /// The `(low, high)` to which dt is clamped.
  std::optional<std::pair<double, double>> dt_limit{};
  /// Shaped like `x`, and may be `x`. Python allocates it if it is absent.
  Tensor out;
  StepOptions step{};
  StateStorage storage{};
  /// "auto", "simple", "vertical" or "horizontal".
  std::string_view algorithm = "auto";
  /// A sequence that reads `pad_slot_id` gets the output of a zero state, as in FlashInfer, and not
  /// zeros. It still writes no state. Not with `log`.
  bool pad_reads_zero = false;
};

/// One Mamba decode step, or up to 16 draft tokens per sequence.
///
/// For each token, head and channel, in fp32:
///
///     dt = clamp(softplus(dt + dt_bias), *dt_limit)
///     s = s * exp(A * dt) + dt * x * B
///     y = (s . C + D * x) * silu(z)
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. If `state` has no heads
/// axis (Mamba-1), no tensor has a heads or a groups axis. For Mamba-2, expand `dt`, `A`, `D` and
/// `dt_bias` with stride 0.
void selective_state_update(const SelectiveStateUpdateArgs& args, Stream stream = nullptr);
Plan explain(const SelectiveStateUpdateArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SelectiveStateUpdateArgs& args,
                                    const std::optional<Target>& target = {});

struct Mamba2LayerStepArgs {
  /// `[slots, heads, head_dim, dstate]`, updated in place.
  Tensor state;
  /// `[slots, channels, columns]`, updated in place. The channels are x, B and C.
  Tensor conv_state;
  /// `[..., width]`, holding z, x, B, C and dt, or all but z.
  Tensor projection;
  ConvFilter conv;
  /// `[heads]`.
  Tensor A;
  /// `[heads]` or `[heads, head_dim]`.
  std::optional<Tensor> D{};
  /// `[heads]`.
  std::optional<Tensor> dt_bias{};
  /// Whether dt goes through a softplus.
  bool dt_softplus = false;
  /// The `(low, high)` to which dt is clamped.
  std::optional<std::pair<double, double>> dt_limit{};
  OutputNorm norm{};
  /// By default the channels of one group of heads.
  std::optional<std::int64_t> norm_group_size{};
  /// `[..., heads * head_dim]`. Python allocates it if it is absent.
  Tensor out;
  StepOptions step{};
  StateStorage storage{};
  /// `[rows, steps, channels, conv_history]`; goes with `intermediate_states_buffer`.
  std::optional<Tensor> intermediate_conv_windows{};
  /// "auto", "cluster" or "split".
  std::string_view algorithm = "auto";
  /// `[..., heads * head_dim]`, if it is not in the projection.
  std::optional<Tensor> z{};
};

/// A layer's decode step, between its input and output projections.
///
/// It is `causal_conv1d_update`, `selective_state_update` and `gated_rms_norm` in one call. `...`
/// is as for `selective_state_update`.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
void mamba2_layer_step(const Mamba2LayerStepArgs& args, Stream stream = nullptr);
Plan explain(const Mamba2LayerStepArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const Mamba2LayerStepArgs& args,
                                    const std::optional<Target>& target = {});

struct SsdPrefillArgs {
  /// `[tokens, heads, head_dim]`.
  Tensor x;
  /// `[tokens, heads]`.
  Tensor dt;
  /// `[heads]`.
  Tensor A;
  /// `[tokens, groups, dstate]`.
  Tensor B;
  /// Shaped like `B`.
  Tensor C;
  /// `[heads]` or `[heads, head_dim]`.
  std::optional<Tensor> D{};
  /// Shaped like `x`.
  std::optional<Tensor> z{};
  /// `[heads]`.
  std::optional<Tensor> dt_bias{};
  /// Whether dt goes through a softplus.
  bool dt_softplus = false;
  /// The `(low, high)` to which dt is clamped.
  std::optional<std::pair<double, double>> dt_limit{};
  /// A state is `[heads, head_dim, dstate]`.
  PrefillOptions prefill{};
  /// Shaped like `x`, and may be `x`. Python allocates it if it is absent.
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

/// The recurrence of `selective_state_update` over packed sequences.
///
/// To work on a slot pool in place, pass it as both `initial_states` and `final_states`, with
/// `state_batch_indices`.
void ssd_prefill(const SsdPrefillArgs& args, Stream stream = nullptr);
Plan explain(const SsdPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SsdPrefillArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
