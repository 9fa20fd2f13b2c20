#include "ops/delta/checks.h"
#include "ops/delta/gated_delta_rule_layer_step/operation.h"

namespace plait::delta_layer {
namespace {

using Args = Op::Args;

// [q, k, v, z] or the same without z, whole or for each key head in turn.
void split_projection(const Args& a, const View<3>& projection, Config& c, Params& p) {
  const i64 ungated = a.conv_state.shape[1];
  const i64 gated = ungated + i64{p.groups} * c.group_rows();
  const i64 width = a.projection.shape[a.projection.rank - 1];
  if (width != ungated && width != gated) {
    fail<ValueError>("projection has width ", width, "; expected ", gated,
                     " for q, k, v and z, or ", ungated, " without z");
  }
  c.norm.gated = width == gated;
  const auto [sequence, token, size] = projection.stride;
  const i64 together = a.interleaved ? 1 : p.groups;
  const i64 keys = together * c.dstate;
  const i64 key_stride = (a.interleaved ? width / p.groups : c.dstate) * size;
  p.C = {projection.data, {sequence, token, key_stride, size}};
  p.B = p.C;
  p.B.data += keys * size;
  p.x = {layer::column(projection, 2 * keys), {sequence, token, c.head_dim * size, size}};
  p.x_gap = a.interleaved ? key_stride - c.group_rows() * size : 0;
  if (c.norm.gated)
    p.gate = {p.x.data + together * c.group_rows() * size, {sequence, token, p.x_gap}};
  p.vector_channels[0] = p.groups * c.dstate;
  p.row_channels = 2 * p.groups * c.dstate;
}

// [b, a], whole or for each key head in turn.
void split_gates(const Tensor& ba, bool interleaved, const step::LeadingAxes& lead,
                 Checker& checker, Config& c, Params& p) {
  const i64 heads = i64{p.groups} * c.heads_per_group;
  const View<3> view = checker.input("ba", ba, float_dtypes,
                                     {lead.sequences, lead.tokens, {"2 * heads", 2 * heads}});
  const auto [sequence, token, stride] = view.stride;
  p.gates.beta = view;
  p.gates.decay = {layer::column(view, interleaved ? c.heads_per_group : heads),
                   {sequence, token, stride, 0}};
  p.gates.group_gap = interleaved ? c.heads_per_group * stride : 0;
  c.gates.decay = c.gates.beta = ba.dtype;
}

}  // namespace

Op::Problem Op::check(const Args& a) {
  require_rank("state", a.state, 4, 4, "[slots, heads, value_dim, key_dim]");
  const auto& shape = a.state.shape;
  step::Heads s = delta::check_heads("state", shape[1], shape[2], "state", 1, shape[3]);
  s.groups.size = layer::read_groups(a.state, a.conv_state, "key heads");
  const step::LeadingAxes lead =
      step::read_leading_axes(a.step.cu_seqlens, "projection", a.projection, 1, "width");
  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  problem.algorithm =
      static_cast<layer::Algorithm>(choose("algorithm", a.algorithm, layer::algorithm_names));
  problem.groups = p.groups = static_cast<int>(s.groups.size);

  Checker checker;
  step::check_recurrence(a.step, a.storage, a.state, lead, s, true, checker, c, p);
  split_projection(a, layer::check_projection(a.projection, lead, checker), c, p);
  c.input = a.projection.dtype;
  p.gates = delta::check_gates(a.gates, lead, s, checker, c.gates, a.ba.has_value());
  if (a.ba) split_gates(*a.ba, a.interleaved, lead, checker, c, p);
  layer::check_separate_gate(a.z, {"heads * value_dim", shape[1] * shape[2]}, lead, checker,
                             c.input, c, p);
  layer::check_conv_and_norm({a.conv_state, a.out, a.conv, a.norm, a.intermediate_conv_windows,
                              lead, c.head_dim, true, true},
                             checker, c, p, c, p);
  step::check_log(a.storage, s, c.log_kind(), checker, c, p);
  problem.device = checker.device();
  return problem;
}

}  // namespace plait::delta_layer

namespace plait {
PLAIT_DEFINE_OPERATION(gated_delta_rule_layer_step, delta_layer::Op)
}
