// Checks that the family's operations share, so that they agree on the cache and the batch.
#pragma once

#include "core/checks.h"
#include "ops/attention/cache.h"

namespace plait::attention {

inline constexpr DTypes half_dtypes{DType::bfloat16, DType::float16};

/// The axes of a tensor of new tokens. Those it does not have are marked absent.
struct TokenShape {
  Axis sequences, tokens, heads, head_dim;
};

TokenShape read_token_shape(const char* name, const Tensor& tensor, const char* heads,
                            const std::optional<Tensor>& cu_seqlens);

Cache check_cache(const Tensor& k_cache, const Tensor& v_cache, std::string_view kv_layout,
                  Axis head_dim, bool written, Checker& checker);

Batch check_batch(const TokenShape& shape, const Tensor& page_table, const Tensor& seq_lens,
                  const std::optional<Tensor>& cu_seqlens, int page_size, Checker& checker);

/// A tensor broadcasts to [`sequences`, `heads`].
Factor check_scale(const char* name, const Scale& scale, Axis sequences, Axis heads,
                   Checker& checker);

}  // namespace plait::attention
