#include "ops/attention/checks.h"

#include <limits>

namespace plait::attention {
namespace {

constexpr i64 max_heads = 4096;
// Tokens times heads. It keeps row numbers in 32 bits.
constexpr i64 max_rows = i64{1} << 30;

}  // namespace

TokenShape read_token_shape(const char* name, const Tensor& tensor, const char* heads,
                            const std::optional<Tensor>& cu_seqlens) {
  TokenShape s{};
  if (cu_seqlens) {
    require_rank(name, tensor, 3, 3, "[tokens, heads, head_dim] with cu_seqlens");
    s.sequences = {"batch", packed_sequences("cu_seqlens", *cu_seqlens), false};
    s.tokens = {"tokens", tensor.shape[0]};
  } else {
    require_rank(name, tensor, 3, 4, "[batch, heads, head_dim] or [batch, T, heads, head_dim]");
    s.sequences = {"batch", tensor.shape[0]};
    s.tokens = {"T", tensor.rank == 4 ? tensor.shape[1] : 1, tensor.rank == 4};
    require_size(name, "batch", s.sequences.size, 0, max_batch);
  }
  s.heads = {heads, tensor.shape[tensor.rank - 2]};
  s.head_dim = {"head_dim", tensor.shape[tensor.rank - 1]};
  require_size(name, heads, s.heads.size, 1, max_heads);
  require_size(name, "tokens", s.tokens.size, 0, max_rows / s.heads.size);
  if (s.head_dim.size < 8 || s.head_dim.size > max_head_dim || s.head_dim.size % 8 != 0) {
    fail<ValueError>(name, " has head_dim ", s.head_dim.size, "; expected a multiple of 8 up to ",
                     max_head_dim);
  }
  return s;
}

Cache check_pages(const Tensor& k_cache, const Tensor& v_cache, std::string_view kv_layout,
                  Axis key_dim, Axis value_dim, bool written, Checker& checker) {
  static constexpr std::array layouts{"NHD", "HND"};
  const bool heads_first = choose("kv_layout", kv_layout, layouts) == 1;
  require_rank("k_cache", k_cache, 4, 4,
               heads_first ? "[pages, kv_heads, page_size, head_dim]"
                           : "[pages, page_size, kv_heads, head_dim]");
  const Axis pages{"pages", k_cache.shape[0]};
  const Axis tokens{"page_size", k_cache.shape[heads_first ? 2 : 1]};
  const Axis heads{"kv_heads", k_cache.shape[heads_first ? 1 : 2]};
  require_size("k_cache", "pages", pages.size, 0, std::numeric_limits<int>::max());
  require_size("k_cache", "kv_heads", heads.size, 1, max_heads);
  require_size("k_cache", "page_size", tokens.size, 1, max_length);

  const auto check = [&](const char* name, const Tensor& tensor, Axis width, DTypes dtypes) {
    const Axis axes[] = {pages, heads_first ? heads : tokens, heads_first ? tokens : heads, width};
    View<4> view = written ? checker.output(name, tensor, dtypes, axes)
                           : checker.input(name, tensor, dtypes, axes);
    require_contiguous_rows(name, tensor);
    if (heads_first) std::swap(view.stride[1], view.stride[2]);
    return view;
  };
  return {check("k_cache", k_cache, key_dim,
                {DType::bfloat16, DType::float16, DType::float8_e4m3fn, DType::int8}),
          check("v_cache", v_cache, value_dim, {k_cache.dtype}), static_cast<int>(pages.size),
          Divisor::of(static_cast<int>(tokens.size)), static_cast<int>(heads.size)};
}

Cache check_cache(const Tensor& k_cache, const Tensor& v_cache, std::string_view kv_layout,
                  Axis head_dim, bool written, Checker& checker) {
  if (k_cache.rank == 4 && (kv_layout == "NHD" || kv_layout == "HND")) {
    const i64 tokens = k_cache.shape[kv_layout == "HND" ? 2 : 1];
    if (tokens != 1 && (tokens < 1 || tokens > max_length || tokens % 16 != 0)) {
      fail<ValueError>("k_cache has page_size ", tokens, " in kv_layout '", kv_layout,
                       "'; expected 1, or a multiple of 16 up to ", max_length);
    }
  }
  return check_pages(k_cache, v_cache, kv_layout, head_dim, head_dim, written, checker);
}

int check_group(const Tensor& q, const Tensor& k_cache, std::string_view kv_layout, i64 heads,
                int kv_heads) {
  if (size_of(q.dtype) == 2 && size_of(k_cache.dtype) == 2 && q.dtype != k_cache.dtype) {
    fail<TypeError>("k_cache has dtype ", to_string(k_cache.dtype), "; expected ",
                    to_string(q.dtype), " like q, float8_e4m3fn or int8");
  }
  if (heads % kv_heads != 0 || heads > max_group * kv_heads) {
    fail<ValueError>("q has ", heads, " heads; expected 1 to ", max_group, " for each of the ",
                     kv_heads, " kv_heads of k_cache, in kv_layout '", kv_layout, '\'');
  }
  return static_cast<int>(heads / kv_heads);
}

int expected_query_len(const std::optional<i64>& max_query_len, bool packed, const TokenShape& s) {
  const int given = check_max_query_len(max_query_len, "cu_seqlens", packed);
  const i64 others = packed ? s.sequences.size - 1 : 0;  // With a token each.
  return static_cast<int>(
      clamped<i64>(given > 0 ? given : s.tokens.size - others, 1, max_length / max_group));
}

Batch check_batch(const TokenShape& shape, const Tensor& page_table, const Tensor& seq_lens,
                  const std::optional<Tensor>& cu_seqlens, int page_size, Checker& checker) {
  const Axis batch{"batch", shape.sequences.size};
  require_rank("page_table", page_table, 2, 2, "[batch, columns]");
  const Axis columns{"columns", page_table.shape[1]};
  require_size("page_table", "columns", columns.size, 0, max_length / page_size);
  return {.packing = cu_seqlens ? checker.packing("cu_seqlens", *cu_seqlens, shape.tokens.size)
                                : Packing{{}, 0, static_cast<int>(batch.size)},
          .lengths = checker.indices("seq_lens", seq_lens, batch),
          .page_table = checker.indices("page_table", page_table, batch, columns),
          .tokens = static_cast<int>(shape.tokens.size),
          .capacity = static_cast<int>(columns.size * page_size)};
}

Factor check_scale(const char* name, const Scale& scale, Axis sequences, Axis heads,
                   Checker& checker) {
  const Tensor* tensor = std::get_if<Tensor>(&scale);
  if (tensor == nullptr) return {{}, require_positive(name, std::get<double>(scale))};
  require_rank(name, *tensor, 0, sequences.present ? 2 : 1,
               sequences.present ? "[], [kv_heads] or [batch, kv_heads]" : "[] or [kv_heads]");
  const auto broadcast = [&](const Axis& axis, int position) {
    const bool present = position >= 0;
    return Axis{axis.name, present && tensor->shape[position] != 1 ? axis.size : 1, present};
  };
  return {
      checker.input(name, *tensor, {DType::float32},
                    {broadcast(sequences, tensor->rank - 2), broadcast(heads, tensor->rank - 1)}),
      1};
}

}  // namespace plait::attention
