#include "ops/common/prefill/checks.h"
#include "ops/delta/checks.h"
#include "ops/delta/gated_delta_rule_prefill/operation.h"
#include "runtime/tensor_map.h"

namespace plait::delta_prefill {

Problem Op::check(const Args& a) {
  require_rank("v", a.v, 3, 3, "[tokens, heads, value_dim]");
  require_rank("k", a.k, 3, 3, "[tokens, key_heads, key_dim]");
  const Axis tokens{"tokens", a.v.shape[0]};
  require_size("v", "tokens", tokens.size, 0, prefill::max_tokens);
  const step::Heads s =
      delta::check_heads("v", a.v.shape[1], a.v.shape[2], "k", a.k.shape[1], a.k.shape[2]);

  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  problem.algorithm =
      static_cast<prefill::Algorithm>(choose("algorithm", a.algorithm, prefill::algorithm_names));
  Checker checker;
  p.x = checker.input("v", a.v, float_dtypes, {tokens, s.heads, s.head_dim});
  p.B = checker.input("k", a.k, {a.v.dtype}, {tokens, s.groups, s.dstate});
  p.C = checker.input("q", a.q, {a.v.dtype}, {tokens, s.groups, s.dstate});
  p.gates = delta::check_gates(a.gates, {no_axis, tokens}, s, checker, c.gates);
  p.out = checker.output("out", a.out, {a.v.dtype}, {tokens, s.heads, s.head_dim}, {&a.v});
  prefill::check_options(a.prefill, tokens.size, 1, {s.heads, s.head_dim, s.dstate}, checker, p);
  prefill::for_states(a.prefill, [](const char* name, const Tensor& states) {
    require_contiguous_lines(name, states, is_transposed(states));
  });
  problem.longest = check_max_query_len(a.max_query_len, "query_start_loc",
                                        a.prefill.query_start_loc.has_value());
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();
  problem.heads = static_cast<int>(s.heads.size);
  problem.groups = static_cast<int>(s.groups.size);

  c.input = a.v.dtype;
  c.initial = dtype_of(a.prefill.initial_states);
  c.kept = prefill::kept_dtype(a.prefill);
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.dstate = static_cast<int>(s.dstate.size);
  c.heads_per_group = problem.heads / problem.groups;
  problem.tensor_names = "q, k, v and out";
  if (c.head_dim % 8 != 0 || c.dstate % 8 != 0)
    problem.untileable = "tensor cores need key_dim and value_dim to be multiples of 8";
  describe_layout(c, p, problem);
  const View<4>& decay = p.gates.decay;
  problem.dense_decays = c.gates.per_channel && size_of(c.gates.decay) == 2 &&
                         decay.stride[3] == 2 && row_alignment(decay) >= 16;
  if (problem.dense_decays) {
    problem.decays = {decay.data, {decay.stride[1], decay.stride[2], decay.stride[3]}};
    const std::array shape{tokens.size, s.heads.size, s.dstate.size};
    problem.mappable = problem.mappable && fits_tensor_map(problem.decays, shape);
  }
  return problem;
}

}  // namespace plait::delta_prefill

namespace plait {
PLAIT_DEFINE_OPERATION(gated_delta_rule_prefill, delta_prefill::Op)
}
