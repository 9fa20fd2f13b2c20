#include "ops/attention/append_kv/operation.h"
#include "ops/attention/checks.h"

namespace plait::append {
namespace {

void check_destination(const AppendKvArgs& a, const attention::TokenShape& s, Checker& checker,
                       Params& p) {
  const bool paged = a.page_table.has_value();
  require_companion("page_table", paged, "seq_lens", a.seq_lens.has_value());
  require_companion("seq_lens", a.seq_lens.has_value(), "page_table", paged);
  require_companion("cu_seqlens", a.cu_seqlens.has_value(), "page_table", paged);
  if (paged == a.slot_mapping.has_value()) {
    fail<ValueError>(paged ? "both slot_mapping and" : "neither slot_mapping nor",
                     " page_table was given; expected one of them");
  }
  if (a.page_table && a.seq_lens) {
    p.batch =
        check_batch(s, *a.page_table, *a.seq_lens, a.cu_seqlens, p.cache.page_size.value, checker);
  } else if (a.slot_mapping) {
    p.slots = checker.indices("slot_mapping", *a.slot_mapping, s.sequences, s.tokens);
    p.batch.tokens = static_cast<int>(s.tokens.size);
  }
  p.pad_slot_id = a.pad_slot_id;
  p.rows = s.tokens.size * (s.sequences.present ? s.sequences.size : 1);
  require_size("k", "tokens in all", p.rows, 0, max_batch);
}

}  // namespace

Problem Op::check(const Args& a) {
  const auto s = attention::read_token_shape("k", a.k, "kv_heads", a.cu_seqlens);
  Params p{};
  Checker checker;
  const Axis channels[] = {s.sequences, s.tokens, s.heads, s.head_dim};
  p.k = checker.input("k", a.k, attention::half_dtypes, channels);
  p.v = checker.input("v", a.v, {a.k.dtype}, channels);
  require_contiguous_rows("k", a.k);
  require_contiguous_rows("v", a.v);
  p.cache = attention::check_cache(a.k_cache, a.v_cache, a.kv_layout, s.head_dim, true, checker);
  if (p.cache.heads != s.heads.size) {
    fail<ValueError>("k has ", s.heads.size, " kv_heads; expected the ", p.cache.heads,
                     " of k_cache, in kv_layout '", a.kv_layout, '\'');
  }
  check_destination(a, s, checker, p);
  p.k_scale = attention::check_scale("k_scale", a.k_scale, no_axis, s.heads, checker);
  p.v_scale = attention::check_scale("v_scale", a.v_scale, no_axis, s.heads, checker);
  p.head_dim = static_cast<int>(s.head_dim.size);
  p.aligned =
      lesser(row_alignment(p.k), row_alignment(p.v)) == 16 &&
      lesser(row_alignment(p.cache.k), row_alignment(p.cache.v)) >= 8 * size_of(a.k_cache.dtype);
  p.dependent = a.enable_pdl;
  return {checker.device(), {a.k.dtype, a.k_cache.dtype}, p};
}

}  // namespace plait::append

namespace plait {
PLAIT_DEFINE_OPERATION(append_kv, append::Op)
}
