#include <cmath>

#include "ops/attention/checks.h"
#include "ops/attention/paged_attention/operation.h"
#include "runtime/tensor_map.h"

namespace plait::attention {
namespace {

using Args = PagedAttentionArgs;

void check_operands(const Args& a, const TokenShape& s, Checker& checker, Params& p) {
  const DTypes dtypes{DType::bfloat16, DType::float16, DType::float8_e4m3fn};
  const Axis channels[] = {s.sequences, s.tokens, s.heads, s.head_dim};
  p.q = checker.input("q", a.q, dtypes, channels);
  require_contiguous_rows("q", a.q);
  p.cache = check_cache(a.k_cache, a.v_cache, a.kv_layout, s.head_dim, false, checker);
  check_group(a.q, a.k_cache, a.kv_layout, s.heads.size, p.cache.heads);
  p.batch =
      check_batch(s, a.page_table, a.seq_lens, a.cu_seqlens, p.cache.page_size.value, checker);
  p.sinks = checker.input("sinks", a.sinks, float_dtypes, {s.heads});
  p.draft_mask = checker.input("draft_mask", a.draft_mask, {DType::int32}, {s.sequences, s.tokens});
  if (a.draft_mask && !a.cu_seqlens && s.tokens.size > max_drafts) {
    fail<ValueError>("q has ", s.tokens.size, " tokens per sequence; expected at most ", max_drafts,
                     " with draft_mask");
  }
  p.out = checker.output("out", a.out, dtypes, channels, {&a.q});
  require_contiguous_rows("out", a.out);
  if (a.lse) {
    p.lse = checker.output("lse", *a.lse, {DType::float32}, {s.sequences, s.tokens, s.heads});
  }
}

void check_numbers(const Args& a, const TokenShape& s, Checker& checker, Params& p) {
  const auto scale = [&](const char* name, const Scale& value) {
    return check_scale(name, value, {"batch", s.sequences.size}, {"kv_heads", p.cache.heads},
                       checker);
  };
  p.q_scale = scale("q_scale", a.q_scale);
  p.k_scale = scale("k_scale", a.k_scale);
  p.v_scale = scale("v_scale", a.v_scale);
  p.out_scale = scale("out_scale", a.out_scale);
  p.softmax_scale = require_positive(
      "softmax_scale",
      a.softmax_scale.value_or(1 / std::sqrt(static_cast<double>(s.head_dim.size))));
  p.soft_cap = require_positive("soft_cap", a.soft_cap.value_or(1));
  const i64 window = a.sliding_window.value_or(max_length);
  if (window < 1) fail<ValueError>("sliding_window is ", window, "; expected at least 1, or none");
  p.sliding_window = static_cast<int>(lesser<i64>(window, max_length));
}

void describe_layout(Problem& problem) {
  Params& p = problem.params;
  Config& c = problem.config;
  const int alignment = std::min(
      {row_alignment(p.cache.k), row_alignment(p.cache.v), c.row_bytes() & -c.row_bytes()});
  c.alignment = alignment >= 8 ? alignment : size_of(c.cache);
  problem.mappable = fits_tensor_map(p.cache.k, problem.cache_bytes()) &&
                     fits_tensor_map(p.cache.v, problem.cache_bytes());
  problem.adjoining = p.cache.k.stride[2] == c.row_bytes() && p.cache.v.stride[2] == c.row_bytes();
  p.aligned =
      row_alignment(p.q) >= 8 * size_of(c.query) && row_alignment(p.out) >= 8 * size_of(c.output);
}

}  // namespace

Problem Op::check(const Args& a) {
  const TokenShape s = read_token_shape("q", a.q, "heads", a.cu_seqlens);
  Problem problem{};
  problem.algorithm = static_cast<Algorithm>(choose("algorithm", a.algorithm, algorithm_names));
  problem.query_len = expected_query_len(a.max_query_len, a.cu_seqlens.has_value(), s);
  problem.dependent = a.enable_pdl;

  Checker checker;
  check_operands(a, s, checker, problem.params);
  check_numbers(a, s, checker, problem.params);
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();

  Config& c = problem.config;
  c.query = a.q.dtype;
  c.cache = a.k_cache.dtype;
  c.output = a.out.dtype;
  c.sinks = dtype_of(a.sinks);
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.group = static_cast<int>(s.heads.size / problem.params.cache.heads);
  c.single = !a.cu_seqlens && s.tokens.size == 1;
  c.ragged = a.cu_seqlens.has_value();
  c.tree = a.draft_mask.has_value();
  c.capped = a.soft_cap.has_value();
  c.large_cap = problem.params.soft_cap > largest_usual_cap;
  describe_layout(problem);
  return problem;
}

}  // namespace plait::attention

namespace plait {
PLAIT_DEFINE_OPERATION(paged_attention, attention::Op)
}
