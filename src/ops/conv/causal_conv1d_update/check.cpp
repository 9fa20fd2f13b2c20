#include "ops/conv/causal_conv1d_update/operation.h"
#include "ops/conv/checks.h"

namespace plait::conv_update {

Problem Op::check(const Args& a) {
  require_rank("conv_state", a.conv_state, 3, 3, "[slots, channels, columns]");
  const bool ragged = a.step.cu_seqlens.has_value();
  require_rank(
      "x", a.x, 2, ragged ? 2 : 3,
      ragged ? "[tokens, channels] with cu_seqlens" : "[batch, channels] or [batch, channels, T]");
  // Drafts come last in x, where other steps have them second.
  Tensor by_token = a.x;
  if (a.x.rank == 3) std::swap(by_token.shape[1], by_token.shape[2]);
  const step::LeadingAxes lead =
      step::read_leading_axes(a.step.cu_seqlens, "x", by_token, 1, "channels");
  const Axis channels{"channels", a.conv_state.shape[1]};
  require_size("conv_state", "channels", channels.size, 1, step::max_channels);

  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  Checker checker;
  const Axis axes[] = {ragged ? lead.tokens : lead.sequences, channels,
                       ragged ? no_axis : lead.tokens};
  const auto by_sequence = [&](const View<3>& view) {
    return ragged ? View<3>{view.data, {0, view.stride[0], view.stride[1]}} : transposed(view);
  };
  p.x = by_sequence(checker.input("x", a.x, float_dtypes, axes));
  p.filter =
      conv::check_filter(a.filter, conv::own_names, a.x.dtype, channels.size, checker, c.conv);
  step::check_routing(a.step, lead, a.conv_state.shape[0], checker, c, p);
  p.pool = conv::check_pool(a.conv_state, a.step.intermediate_states_buffer, conv::own_names,
                            channels.size, c, checker, c.conv, p);
  p.out = by_sequence(checker.output("out", a.out, {a.x.dtype}, axes, {&a.x}));
  problem.device = checker.device();
  return problem;
}

}  // namespace plait::conv_update

namespace plait {
PLAIT_DEFINE_OPERATION(causal_conv1d_update, conv_update::Op)
}
