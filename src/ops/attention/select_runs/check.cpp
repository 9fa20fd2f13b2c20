#include <limits>

#include "ops/attention/checks.h"
#include "ops/attention/select_runs/operation.h"

namespace plait::selection {
namespace {

void check_keys(const SelectRunsArgs& a, Axis head_dim, Checker& checker, Params& p) {
  require_rank("k_cache", a.k_cache, 3, 3, "[pages, page_size, head_dim]");
  const Axis pages{"pages", a.k_cache.shape[0]};
  const Axis runs{"page_size", a.k_cache.shape[1]};
  require_size("k_cache", "pages", pages.size, 0, std::numeric_limits<int>::max());
  require_size("k_cache", "page_size", runs.size, 1, max_runs);
  p.k = checker.input("k_cache", a.k_cache, {a.q.dtype}, {pages, runs, head_dim});
  require_contiguous_rows("k_cache", a.k_cache);
  p.pages = static_cast<int>(pages.size);
  p.page_size = Divisor::of(static_cast<int>(runs.size));
  require_rank("page_table", a.page_table, 2, 2, "[batch, columns]");
  require_size("page_table", "columns", a.page_table.shape[1], 0, max_runs / runs.size);
}

}  // namespace

Problem Op::check(const Args& a) {
  const auto s = attention::read_token_shape("q", a.q, "heads", a.cu_seqlens);
  require_size("q", "heads", s.heads.size, 1, max_heads);
  require_value("run_length", a.run_length, 1, attention::max_run_length);
  require_value("top_k", a.top_k, 1, attention::max_top_k);
  Problem problem{};
  problem.query_len = expected_query_len(a.max_query_len, a.cu_seqlens.has_value(), s);
  problem.dependent = a.enable_pdl;

  Params& p = problem.params;
  Checker checker;
  p.q = checker.input("q", a.q, {DType::bfloat16, DType::float16, DType::float8_e4m3fn},
                      {s.sequences, s.tokens, s.heads, s.head_dim});
  require_contiguous_rows("q", a.q);
  check_keys(a, s.head_dim, checker, p);
  const int run_length = static_cast<int>(a.run_length);
  p.batch = check_run_batch(a, s, p.page_size.value * run_length, checker);
  p.batch.capacity += run_length - 1;  // An unfinished run has no key yet.
  p.out = checker.output("out", a.out, {DType::int32}, {s.sequences, s.tokens, {"top_k", a.top_k}});
  p.top_k = static_cast<int>(a.top_k);
  p.aligned = row_alignment(p.q) >= 8 * size_of(a.q.dtype);
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();

  Config& c = problem.config;
  c.dtype = a.q.dtype;
  c.heads = static_cast<int>(s.heads.size);
  c.head_dim = static_cast<int>(s.head_dim.size);
  const bool whole_chunks = row_alignment(p.k) == 16 && c.head_dim * size_of(c.dtype) % 16 == 0;
  c.alignment = whole_chunks ? 16 : size_of(c.dtype);
  return problem;
}

}  // namespace plait::selection

namespace plait {
PLAIT_DEFINE_OPERATION(select_runs, selection::Op)
}
