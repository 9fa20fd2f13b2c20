#include "ops/mamba/checks.h"
#include "ops/mamba/mamba2_layer_step/operation.h"

namespace plait::mamba2_layer {
namespace {

using Args = Op::Args;

step::Heads read_heads(const Args& a) {
  require_rank("state", a.state, 4, 4, "[slots, heads, head_dim, dstate]");
  const auto& shape = a.state.shape;
  require_size("state", "dstate", shape[3], 1, step::max_dstate);
  require_size("state", "head_dim", shape[2], 1, mamba::max_head_dim);
  require_size("state", "heads", shape[1], 1, step::max_channels / shape[2]);
  return {{"heads", shape[1]},
          {"groups", layer::read_groups(a.state, a.conv_state, "groups")},
          {"head_dim", shape[2]},
          {"dstate", shape[3]}};
}

// [z, x, B, C, dt], or the same without z.
void split_projection(const Args& a, const View<3>& projection, const step::Heads& s, Config& c,
                      Params& p) {
  const i64 rows = s.heads.size * s.head_dim.size;
  const i64 vectors = s.groups.size * s.dstate.size;
  const i64 ungated = rows + 2 * vectors + s.heads.size;
  const i64 width = a.projection.shape[a.projection.rank - 1];
  if (width != ungated && width != rows + ungated) {
    fail<ValueError>("projection has width ", width, "; expected ", rows + ungated,
                     " for z, x, B, C and dt, or ", ungated, " without z");
  }
  c.norm.gated = width != ungated;
  const auto [sequence, token, size] = projection.stride;
  const i64 x = width - ungated;
  if (c.norm.gated) p.gate = {projection.data, {sequence, token, 0}};
  p.x = {layer::column(projection, x), {sequence, token, s.head_dim.size * size, size}};
  p.B = {layer::column(projection, x + rows), {sequence, token, s.dstate.size * size, size}};
  p.C = p.B;
  p.C.data += vectors * size;
  p.dt = {layer::column(projection, x + rows + 2 * vectors), {sequence, token, size, 0}};
  p.vector_channels[0] = static_cast<int>(rows);
  p.vector_channels[1] = static_cast<int>(rows + vectors);
}

}  // namespace

Op::Problem Op::check(const Args& a) {
  const step::Heads s = read_heads(a);
  const step::LeadingAxes lead =
      step::read_leading_axes(a.step.cu_seqlens, "projection", a.projection, 1, "width");
  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  problem.algorithm =
      static_cast<layer::Algorithm>(choose("algorithm", a.algorithm, layer::algorithm_names));
  problem.groups = p.groups = static_cast<int>(s.groups.size);
  p.step_size = mamba::check_step_rule(a.dt_softplus, a.dt_limit);

  Checker checker;
  step::check_recurrence(a.step, a.storage, a.state, lead, s, false, checker, c, p);
  split_projection(a, layer::check_projection(a.projection, lead, checker), s, c, p);
  c.input = c.dt = a.projection.dtype;
  layer::check_separate_gate(a.z, {"heads * head_dim", s.heads.size * s.head_dim.size}, lead,
                             checker, c.input, c, p);
  const DTypes weights{DType::float32, c.input};
  p.A = checker.input("A", a.A, weights, {s.heads, no_axis, no_axis});
  p.D = checker.input("D", a.D, weights,
                      {s.heads, {"head_dim", s.head_dim.size, a.D && a.D->rank > 1}});
  p.dt_bias = checker.input("dt_bias", a.dt_bias, weights, {s.heads, no_axis});
  c.A = a.A.dtype;
  c.D = dtype_of(a.D);
  c.dt_bias = dtype_of(a.dt_bias);
  c.tied = true;

  require_companion("norm_group_size", a.norm_group_size.has_value(), "norm_weight",
                    a.norm.weight.has_value());
  layer::check_conv_and_norm({a.conv_state, a.out, a.conv, a.norm, a.intermediate_conv_windows,
                              lead, a.norm_group_size.value_or(c.group_rows()), false, false},
                             checker, c, p, c, p);
  step::check_log(a.storage, s, step::LogKind::mamba2, checker, c, p);
  problem.device = checker.device();
  return problem;
}

}  // namespace plait::mamba2_layer

namespace plait {
PLAIT_DEFINE_OPERATION(mamba2_layer_step, mamba2_layer::Op)
}
