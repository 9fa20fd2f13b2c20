// Checks that the family's operations share, so that they agree on the cache and the batch.
#pragma once

#include "core/checks.h"
#include "ops/attention/runs.h"

namespace plait::attention {

inline constexpr DTypes half_dtypes{DType::bfloat16, DType::float16};
inline constexpr i64 max_group = 64;

/// The axes of a tensor of new tokens. Those it does not have are marked absent.
struct TokenShape {
  Axis sequences, tokens, heads, head_dim;
};

TokenShape read_token_shape(const char* name, const Tensor& tensor, const char* heads,
                            const std::optional<Tensor>& cu_seqlens);

/// With pages of any size.
Cache check_pages(const Tensor& k_cache, const Tensor& v_cache, std::string_view kv_layout,
                  Axis key_dim, Axis value_dim, bool written, Checker& checker);

/// With pages of one token or of a multiple of 16, and values as wide as the keys.
Cache check_cache(const Tensor& k_cache, const Tensor& v_cache, std::string_view kv_layout,
                  Axis head_dim, bool written, Checker& checker);

/// That `q` suits the cache. Returns the query heads to a KV head.
int check_group(const Tensor& q, const Tensor& k_cache, std::string_view kv_layout, i64 heads,
                int kv_heads);

/// The most tokens that a sequence is expected to have.
int expected_query_len(const std::optional<i64>& max_query_len, bool packed, const TokenShape& s);

Batch check_batch(const TokenShape& shape, const Tensor& page_table, const Tensor& seq_lens,
                  const std::optional<Tensor>& cu_seqlens, int page_size, Checker& checker);

/// The batch of a sparse operation, whose `run_length` has been checked.
template <class Args>
RunBatch check_run_batch(const Args& a, const TokenShape& shape, int page_tokens,
                         Checker& checker) {
  RunBatch batch{check_batch(shape, a.page_table, a.seq_lens, a.cu_seqlens, page_tokens, checker),
                 {},
                 Divisor::of(static_cast<int>(a.run_length))};
  if (a.positions) {
    batch.positions = checker.indices("positions", *a.positions, shape.sequences, shape.tokens);
  }
  require_size("q", "tokens in all", batch.all_tokens(), 0, max_batch / shape.heads.size);
  return batch;
}

/// A tensor broadcasts to [`sequences`, `heads`].
Factor check_scale(const char* name, const Scale& scale, Axis sequences, Axis heads,
                   Checker& checker);

}  // namespace plait::attention
