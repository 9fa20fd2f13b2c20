#include "ops/common/prefill/checks.h"
#include "ops/mamba/checks.h"
#include "ops/mamba/ssd_prefill/operation.h"

namespace plait::ssd {
namespace {

using Args = SsdPrefillArgs;

struct Shape {
  Axis tokens, heads, groups, head_dim, dstate;
};

Shape read_shape(const Args& a) {
  require_rank("x", a.x, 3, 3, "[tokens, heads, head_dim]");
  require_rank("B", a.B, 3, 3, "[tokens, groups, dstate]");
  const Shape s{.tokens = {"tokens", a.x.shape[0]},
                .heads = {"heads", a.x.shape[1]},
                .groups = {"groups", a.B.shape[1]},
                .head_dim = {"head_dim", a.x.shape[2]},
                .dstate = {"dstate", a.B.shape[2]}};
  require_size("x", "tokens", s.tokens.size, 0, prefill::max_tokens);
  require_size("x", "head_dim", s.head_dim.size, 1, mamba::max_head_dim);
  require_size("x", "heads", s.heads.size, 1, step::max_channels / s.head_dim.size);
  require_size("B", "dstate", s.dstate.size, 1, step::max_dstate);
  mamba::check_groups(s.groups.size, s.heads.size);
  return s;
}

void check_operands(const Args& a, const Shape& s, Checker& checker, Params& p) {
  const Axis channels[] = {s.tokens, s.heads, s.head_dim};
  const Axis vectors[] = {s.tokens, s.groups, s.dstate};
  const DTypes like_x{a.x.dtype};
  const DTypes weights{DType::float32, a.x.dtype};
  p.x = checker.input("x", a.x, float_dtypes, channels);
  p.dt = checker.input("dt", a.dt, weights, {s.tokens, s.heads});
  p.A = checker.input("A", a.A, weights, {s.heads});
  p.B = checker.input("B", a.B, like_x, vectors);
  p.C = checker.input("C", a.C, like_x, vectors);
  if (a.D) require_rank("D", *a.D, 1, 2, "[heads] or [heads, head_dim]");
  p.D = checker.input("D", a.D, weights,
                      {s.heads, {"head_dim", s.head_dim.size, a.D && a.D->rank == 2}});
  p.z = checker.input("z", a.z, like_x, channels);
  p.dt_bias = checker.input("dt_bias", a.dt_bias, weights, {s.heads});
  p.out = checker.output("out", a.out, like_x, channels, {&a.x});
}

}  // namespace

Problem Op::check(const Args& a) {
  const Shape s = read_shape(a);
  Problem problem{};
  problem.algorithm =
      static_cast<prefill::Algorithm>(choose("algorithm", a.algorithm, prefill::algorithm_names));
  problem.params.step_size = mamba::check_step_rule(a.dt_softplus, a.dt_limit);

  Checker checker;
  check_operands(a, s, checker, problem.params);
  prefill::check_options(a.prefill, s.tokens.size, 1, {s.heads, s.head_dim, s.dstate}, checker,
                         problem.params);
  prefill::for_states(a.prefill, require_contiguous_rows);
  problem.longest = check_max_query_len(a.max_query_len, "query_start_loc",
                                        a.prefill.query_start_loc.has_value());
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();
  problem.heads = static_cast<int>(s.heads.size);
  problem.groups = static_cast<int>(s.groups.size);

  Config& c = problem.config;
  c.input = a.x.dtype;
  c.dt = a.dt.dtype;
  c.A = a.A.dtype;
  c.D = dtype_of(a.D);
  c.z = dtype_of(a.z);
  c.dt_bias = dtype_of(a.dt_bias);
  c.initial = dtype_of(a.prefill.initial_states);
  c.kept = prefill::kept_dtype(a.prefill);
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.dstate = static_cast<int>(s.dstate.size);
  c.heads_per_group = problem.heads / problem.groups;
  problem.tensor_names = "x, B, C, z and out";
  if (c.head_dim % 8 != 0 || c.dstate % 8 != 0) {
    problem.untileable = "tensor cores need head_dim and dstate to be multiples of 8";
  }
  describe_layout(c, problem.params, problem);
  return problem;
}

}  // namespace plait::ssd

namespace plait {
PLAIT_DEFINE_OPERATION(ssd_prefill, ssd::Op)
}
