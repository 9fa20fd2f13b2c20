// Written by `python -m api` from api/operations. Edit those, not this.
//
// Normalisation. docs/gated_rms_norm.md gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

/// The gate and norm that end a fused layer step.
struct OutputNorm {
  /// Without it, there is no norm.
  std::optional<Tensor> weight{};
  /// Added to the norm's mean.
  double eps = 1e-06;
  /// "silu" or "sigmoid".
  std::string_view gate_activation = "silu";
  /// Whether the norm comes before the gate. By default as in the family's models.
  std::optional<bool> before_gate{};
};

struct GatedRmsNormArgs {
  /// `[tokens, width]`, or with two leading axes, such as `[tokens, heads, head_dim]`.
  Tensor x;
  /// `[width]`. By default ones.
  std::optional<Tensor> weight{};
  /// Shaped like `x`. By default there is no gate.
  std::optional<Tensor> z{};
  /// The channels that share a mean. By default the width.
  std::optional<std::int64_t> group_size{};
  /// Added to the mean.
  double eps = 1e-06;
  /// "silu" or "sigmoid".
  std::string_view activation = "silu";
  /// Whether the norm comes before the gate.
  bool norm_before_gate = false;
  /// Shaped like `x`, and may be `x` or `z`. Python allocates it if it is absent.
  Tensor out;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
};

/// RMSNorm of each group of channels, gated by `z` before or after.
///
/// With `g = activation(z)`, in fp32:
///
///     y = weight * (x * g) / sqrt(mean((x * g) ** 2) + eps)  # Mamba-2
///     y = weight * g * x / sqrt(mean(x ** 2) + eps)          # norm_before_gate: the delta rule
void gated_rms_norm(const GatedRmsNormArgs& args, Stream stream = nullptr);
Plan explain(const GatedRmsNormArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const GatedRmsNormArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
