#include "ops/delta/checks.h"
#include "ops/delta/gated_delta_rule_update/operation.h"

namespace plait::delta_step {

Problem Op::check(const Args& a) {
  require_rank("state", a.state, 4, 4, "[slots, heads, value_dim, key_dim]");
  const step::LeadingAxes lead =
      step::read_leading_axes(a.step.cu_seqlens, "v", a.v, 2, "heads, value_dim");
  const int rank = a.v.rank;
  require_rank("k", a.k, rank, rank, "the leading axes of v, then [key_heads, key_dim]");
  const step::Heads s = delta::check_heads("v", a.v.shape[rank - 2], a.v.shape[rank - 1], "k",
                                           a.k.shape[rank - 2], a.k.shape[rank - 1]);
  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  Checker checker;
  step::check_recurrence(a.step, a.storage, a.state, lead, s, true, checker, c, p);
  const Axis values[] = {lead.sequences, lead.tokens, s.heads, s.head_dim};
  const Axis keys[] = {lead.sequences, lead.tokens, s.groups, s.dstate};
  p.x = checker.input("v", a.v, float_dtypes, values);
  p.B = checker.input("k", a.k, {a.v.dtype}, keys);
  p.C = checker.input("q", a.q, {a.v.dtype}, keys);
  p.gates = delta::check_gates(a.gates, lead, s, checker, c.gates);
  p.out = checker.output("out", a.out, {a.v.dtype}, values, {&a.v});
  c.input = a.v.dtype;
  step::check_log(a.storage, s, c.log_kind(), checker, c, p);
  problem.device = checker.device();
  problem.groups = static_cast<int>(s.groups.size);
  return problem;
}

}  // namespace plait::delta_step

namespace plait {
PLAIT_DEFINE_OPERATION(gated_delta_rule_update, delta_step::Op)
}
