#include "ops/mamba/checks.h"
#include "ops/mamba/selective_state_update/operation.h"

namespace plait::ssu {
namespace {

using Args = SelectiveStateUpdateArgs;

step::Heads read_heads(const Args& a) {
  const bool headed = a.state.rank == 4;
  require_rank("B", a.B, a.x.rank, a.x.rank,
               headed ? "the leading axes of x, then [groups, dstate]"
                      : "the leading axes of x, then [dstate]");
  const step::Heads s{.heads = {"heads", headed ? a.state.shape[1] : 1, headed},
                      .groups = {"groups", headed ? a.B.shape[a.B.rank - 2] : 1, headed},
                      .head_dim = {headed ? "head_dim" : "dim", a.state.shape[a.state.rank - 2]},
                      .dstate = {"dstate", a.state.shape[a.state.rank - 1]}};
  require_size("state", "dstate", s.dstate.size, 1, step::max_dstate);
  require_size("state", s.head_dim.name, s.head_dim.size, 1, step::max_channels);
  require_size("state", "heads", s.heads.size, 1, step::max_channels / s.head_dim.size);
  mamba::check_groups(s.groups.size, s.heads.size);
  return s;
}

void check_operands(const Args& a, const step::LeadingAxes& lead, const step::Heads& s,
                    Checker& checker, Params& p) {
  const Axis channels[] = {lead.sequences, lead.tokens, s.heads, s.head_dim};
  const Axis vectors[] = {lead.sequences, lead.tokens, s.groups, s.dstate};
  const DTypes like_x{a.x.dtype};
  const DTypes weights{DType::float32, a.x.dtype};
  p.x = checker.input("x", a.x, float_dtypes, channels);
  p.dt = checker.input("dt", a.dt, weights, channels);
  p.A = checker.input("A", a.A, weights, {s.heads, s.head_dim, s.dstate});
  p.B = checker.input("B", a.B, like_x, vectors);
  p.C = checker.input("C", a.C, like_x, vectors);
  p.D = checker.input("D", a.D, weights, {s.heads, s.head_dim});
  p.z = checker.input("z", a.z, like_x, channels);
  p.dt_bias = checker.input("dt_bias", a.dt_bias, weights, {s.heads, s.head_dim});
  p.out = checker.output("out", a.out, like_x, channels, {&a.x});

  // Mamba-1's one "head" is the whole model's width.
  if (s.heads.present && p.A.stride[1] == 0) {
    require_size("state", "head_dim", s.head_dim.size, 1, mamba::max_head_dim);
  }
}

void require_one_decay(const Params& p, const step::Heads& s) {
  const char* name = p.dt.stride[3] != 0 ? "dt" : "dt_bias";
  if (p.A.stride[1] != 0 || p.A.stride[2] != 0) name = "A";
  if (!s.heads.present)
    fail<ValueError>("state has 3 axes; with a log, expected [slots, heads, head_dim, dstate]");
  if ((p.dt.stride[3] | p.dt_bias.stride[1] | p.A.stride[1] | p.A.stride[2]) != 0) {
    fail<ValueError>(name,
                     " varies within a head; with a log, expected one value for each head, "
                     "expanded with stride 0");
  }
}

}  // namespace

Problem Op::check(const Args& a) {
  require_rank("state", a.state, 3, 4, "[slots, heads, head_dim, dstate] or [slots, dim, dstate]");
  const step::LeadingAxes lead = step::read_leading_axes(
      a.step.cu_seqlens, "x", a.x, a.state.rank - 2, a.state.rank == 4 ? "heads, head_dim" : "dim");
  const step::Heads shape = read_heads(a);
  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  problem.algorithm = static_cast<Algorithm>(choose("algorithm", a.algorithm, algorithm_names));
  p.step_size = mamba::check_step_rule(a.dt_softplus, a.dt_limit);

  Checker checker;
  step::check_recurrence(a.step, a.storage, a.state, lead, shape, false, checker, c, p);
  check_operands(a, lead, shape, checker, p);
  c.input = a.x.dtype;
  require_only_one("pad_reads_zero", a.pad_reads_zero, "log", a.storage.log.has_value());
  c.zero_pads = a.pad_reads_zero && c.indexed;
  if (a.storage.log) require_one_decay(p, shape);
  step::check_log(a.storage, shape, step::LogKind::mamba2, checker, c, p);
  problem.device = checker.device();
  problem.groups = static_cast<int>(shape.groups.size);

  c.dt = a.dt.dtype;
  c.A = a.A.dtype;
  c.D = dtype_of(a.D);
  c.z = dtype_of(a.z);
  c.dt_bias = dtype_of(a.dt_bias);
  c.tied = p.A.stride[2] == 0;
  return problem;
}

}  // namespace plait::ssu

namespace plait {
PLAIT_DEFINE_OPERATION(selective_state_update, ssu::Op)
}
