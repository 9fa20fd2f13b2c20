// Checks that the families' fused layers share.
#pragma once

#include "ops/common/layer/params.h"
#include "ops/conv/checks.h"
#include "plait/norm.h"

namespace plait::layer {

enum class Algorithm { automatic, split, cluster };
inline constexpr std::array algorithm_names{"auto", "split", "cluster"};

inline constexpr conv::Names names{"conv_weight", "conv_bias", "conv_activation", "conv_history",
                                   "intermediate_conv_windows"};

template <class C, class P>
struct Problem : step::Problem<Fused<C>, FusedParams<P>> {
  Algorithm algorithm;
};

/// The arguments that both families have, and what a family has made of its own.
struct Call {
  const Tensor &conv_state, &out;
  const ConvFilter& conv;
  const OutputNorm& norm;
  const std::optional<Tensor>& windows;
  const step::LeadingAxes& lead;
  i64 norm_size;
  bool weight_per_group;  ///< The norm's weight is one group's, and not the whole width's.
  bool norm_first;        ///< By default.
};

/// The number of groups whose B and C the convolution has room for, beside x.
i64 read_groups(const Tensor& state, const Tensor& conv_state, const char* what);

/// The projection as [sequence, token, column].
View<3> check_projection(const Tensor& projection, const step::LeadingAxes& lead, Checker& checker);

/// `count` elements on from a view's start.
template <int Rank>
char* column(const View<Rank>& view, i64 count) {
  return view.data + count * view.stride[Rank - 1];
}

/// For a `z` that is not in the projection.
void check_separate_gate(const std::optional<Tensor>& z, Axis width, const step::LeadingAxes& lead,
                         Checker& checker, DType input, LayerConfig& c, LayerParams& p);

/// For a step whose recurrence is checked, and whose `groups` and `gate` are set.
void check_conv_and_norm(const Call& call, Checker& checker, const step::Config& step,
                         step::Params& views, LayerConfig& c, LayerParams& p);

}  // namespace plait::layer
