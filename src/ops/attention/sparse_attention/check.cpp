#include <cmath>

#include "ops/attention/checks.h"
#include "ops/attention/sparse_attention/operation.h"

namespace plait::sparse {
namespace {

using attention::TokenShape;

Axis read_value_dim(const Tensor& v_cache, Axis head_dim) {
  if (v_cache.rank != 4) return head_dim;  // The check of its shape refuses it.
  const i64 size = v_cache.shape[3];
  if (size < 8 || size > attention::max_head_dim || size % 8 != 0) {
    fail<ValueError>("v_cache has value_dim ", size, "; expected a multiple of 8 up to ",
                     attention::max_head_dim);
  }
  return {"value_dim", size};
}

void check_runs(const SparseAttentionArgs& a, const TokenShape& s, Checker& checker, Params& p) {
  require_value("run_length", a.run_length, 1, attention::max_run_length);
  p.batch = check_run_batch(a, s, p.cache.page_size.value, checker);
  require_rank("runs", a.runs, a.q.rank - 1, a.q.rank - 1, "[..., top_k], with the tokens of q");
  const Axis top_k{"top_k", a.runs.shape[a.runs.rank - 1]};
  require_size("runs", "top_k", top_k.size, 0, attention::max_top_k);
  p.runs = checker.input("runs", a.runs, index_dtypes, {s.sequences, s.tokens, top_k});
  p.run_bytes = size_of(a.runs.dtype);
  p.top_k = static_cast<int>(top_k.size);
}

void check_scales(const SparseAttentionArgs& a, const TokenShape& s, Checker& checker, Params& p) {
  const auto scale = [&](const char* name, const Scale& value) {
    return attention::check_scale(name, value, {"batch", s.sequences.size},
                                  {"kv_heads", p.cache.heads}, checker);
  };
  p.q_scale = scale("q_scale", a.q_scale);
  p.k_scale = scale("k_scale", a.k_scale);
  p.v_scale = scale("v_scale", a.v_scale);
  p.softmax_scale = require_positive(
      "softmax_scale",
      a.softmax_scale.value_or(1 / std::sqrt(static_cast<double>(s.head_dim.size))));
}

}  // namespace

Problem Op::check(const Args& a) {
  const TokenShape s = attention::read_token_shape("q", a.q, "heads", a.cu_seqlens);
  const Axis value_dim = read_value_dim(a.v_cache, s.head_dim);
  Problem problem{};
  problem.algorithm =
      static_cast<Algorithm>(choose("algorithm", a.algorithm, attention::algorithm_names));
  problem.query_len = expected_query_len(a.max_query_len, a.cu_seqlens.has_value(), s);
  problem.dependent = a.enable_pdl;

  Params& p = problem.params;
  Config& c = problem.config;
  Checker checker;
  p.q = checker.input("q", a.q, {DType::bfloat16, DType::float16, DType::float8_e4m3fn},
                      {s.sequences, s.tokens, s.heads, s.head_dim});
  require_contiguous_rows("q", a.q);
  p.cache = attention::check_pages(a.k_cache, a.v_cache, a.kv_layout, s.head_dim, value_dim, false,
                                   checker);
  c.group = attention::check_group(a.q, a.k_cache, a.kv_layout, s.heads.size, p.cache.heads);
  check_runs(a, s, checker, p);
  const Axis outputs[] = {s.sequences, s.tokens, s.heads, value_dim};
  p.gate = checker.input("gate", a.gate, attention::half_dtypes, outputs);
  if (a.gate) require_contiguous_rows("gate", *a.gate);
  p.out = checker.output("out", a.out, attention::half_dtypes, outputs);
  require_contiguous_rows("out", a.out);
  check_scales(a, s, checker, p);
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();

  c.query = a.q.dtype;
  c.cache = a.k_cache.dtype;
  c.output = a.out.dtype;
  c.gate = dtype_of(a.gate);
  c.ragged = a.cu_seqlens.has_value();
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.value_dim = static_cast<int>(value_dim.size);
  const bool whole_chunks = lesser(row_alignment(p.cache.k), row_alignment(p.cache.v)) == 16 &&
                            (c.head_dim | c.value_dim) * size_of(c.cache) % 16 == 0;
  c.alignment = whole_chunks ? 16 : size_of(c.cache);
  p.aligned = row_alignment(p.q) >= 8 * size_of(c.query) &&
              lesser(row_alignment(p.gate), row_alignment(p.out)) == 16;
  return problem;
}

}  // namespace plait::sparse

namespace plait {
PLAIT_DEFINE_OPERATION(sparse_attention, sparse::Op)
}
