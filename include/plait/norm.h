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

/// The gate and norm that end a fused layer step. Without a weight there is no norm.
struct OutputNorm {
  std::optional<Tensor> weight{};
  double eps = 1e-6;
  std::string_view gate_activation = "silu";
  std::optional<bool> before_gate{};  ///< by default as in the family's models
};

struct GatedRmsNormArgs {
  Tensor x;                                  ///< [tokens, width], or with two leading axes
  std::optional<Tensor> weight{};            ///< [width]
  std::optional<Tensor> z{};                 ///< like x
  std::optional<std::int64_t> group_size{};  ///< by default the width
  double eps = 1e-6;
  std::string_view activation = "silu";
  bool norm_before_gate = false;
  Tensor out;  ///< like x, and may be x or z
  bool enable_pdl = false;
};

/// RMSNorm of each group of channels, gated by `z` before or after. Asynchronous on a GPU.
void gated_rms_norm(const GatedRmsNormArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor.
Plan explain(const GatedRmsNormArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any number of tokens and alignment,
/// and returns their names.
std::vector<std::string> precompile(const GatedRmsNormArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
