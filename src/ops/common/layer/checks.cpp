#include "ops/common/layer/checks.h"

#include <algorithm>

#include "ops/norm/checks.h"

namespace plait::layer {
namespace {

void check_norm(const Call& call, i64 width, Checker& checker, const step::Config& step,
                const View<3>& out, norm::Config& c, LayerParams& p) {
  const std::optional<Tensor>& weight = call.norm.weight;
  const i64 size = weight ? call.norm_size : step.head_dim;
  norm::check_group_size("norm_group_size", size, width);
  const Axis axis =
      call.weight_per_group ? Axis{"value_dim", size} : Axis{"heads * head_dim", width};
  p.norm_weight = checker.input("norm_weight", weight, {DType::float32, step.input}, {axis});
  if (weight) require_contiguous_rows("norm_weight", *weight);
  p.norm_weight.stride[0] *= call.weight_per_group ? 0 : size;
  p.eps = require_positive("norm_eps", call.norm.eps);

  const auto gap = static_cast<u64>(p.gate.stride[2]) | 16U;
  const int alignment = std::min({row_alignment(out), row_alignment(p.gate),
                                  row_alignment(p.norm_weight), static_cast<int>(gap & -gap)});
  c = {.input = step.input,
       .weight = dtype_of(weight),
       .size = static_cast<int>(size),
       .gated = c.gated,
       .sigmoid = norm::is_sigmoid("gate_activation", call.norm.gate_activation),
       .norm_first = call.norm.before_gate.value_or(call.norm_first),
       .normed = weight.has_value(),
       .aligned = alignment == 16 && size * size_of(step.input) % 16 == 0,
       .lanes = 0};
  c.lanes = c.lanes_for(norm::usual_chunks);
}

}  // namespace

i64 read_groups(const Tensor& state, const Tensor& conv_state, const char* what) {
  require_rank("conv_state", conv_state, 3, 3, "[slots, channels, columns]");
  const i64 rows = state.shape[1] * state.shape[2];
  const i64 pair = 2 * state.shape[3];
  const i64 shared = conv_state.shape[1] - rows;
  if (shared < pair || shared % pair != 0 || state.shape[1] % (shared / pair) != 0) {
    fail<ValueError>("conv_state has ", conv_state.shape[1], " channels; expected ", rows, " + ",
                     pair, " * ", what, ", which divide the ", state.shape[1], " heads");
  }
  require_size("conv_state", "channels", conv_state.shape[1], 1, step::max_channels);
  return shared / pair;
}

View<3> check_projection(const Tensor& projection, const step::LeadingAxes& lead,
                         Checker& checker) {
  const View<3> view = checker.input(
      "projection", projection, float_dtypes,
      {lead.sequences, lead.tokens, {"width", projection.shape[projection.rank - 1]}});
  require_contiguous_rows("projection", projection);
  return {view.data, {view.stride[0], view.stride[1], size_of(projection.dtype)}};
}

void check_separate_gate(const std::optional<Tensor>& z, Axis width, const step::LeadingAxes& lead,
                         Checker& checker, DType input, LayerConfig& c, LayerParams& p) {
  if (!z) return;
  require_only_one("z", true, "a projection that holds z", c.norm.gated);
  p.gate = checker.input("z", *z, {input}, {lead.sequences, lead.tokens, width});
  require_contiguous_rows("z", *z);
  p.gate.stride[2] = 0;
  c.norm.gated = true;
}

void check_conv_and_norm(const Call& call, Checker& checker, const step::Config& step,
                         step::Params& views, LayerConfig& c, LayerParams& p) {
  const i64 width = i64{p.groups} * step.group_rows();
  const i64 channels = call.conv_state.shape[1];
  const char* snapshots = "intermediate_states_buffer";
  require_companion(names.windows, call.windows.has_value(), snapshots, step.snapshots);
  require_companion(snapshots, step.snapshots, names.windows, call.windows.has_value());
  const i64 rows = views.snapshot_capacity;
  p.filter = conv::check_filter(call.conv, names, step.input, channels, checker, c.conv);
  p.pool = conv::check_pool(call.conv_state, call.windows, names, channels, step, checker, c.conv,
                            views);
  if (views.snapshot_capacity != rows) {
    fail<ValueError>(names.windows, " has ", views.snapshot_capacity, " rows; expected ", rows,
                     ", as ", snapshots, " has");
  }

  const View<3> out =
      checker.output("out", call.out, {step.input},
                     {call.lead.sequences, call.lead.tokens, {"heads * head_dim", width}});
  require_contiguous_rows("out", call.out);
  const i64 size = size_of(step.input);
  views.out = {out.data, {out.stride[0], out.stride[1], step.head_dim * size, size}};
  check_norm(call, width, checker, step, out, c.norm, p);
}

}  // namespace plait::layer
