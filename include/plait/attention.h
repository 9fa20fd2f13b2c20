// Written by `python -m api` from api/operations. Edit those, not this.
//
// Attention over a paged cache. docs/paged_attention.md gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

struct PagedAttentionArgs {
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3.
  Tensor q;
  /// `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8.
  Tensor k_cache;
  /// Like `k_cache`.
  Tensor v_cache;
  /// `[batch, columns]`; each sequence's pages, in order.
  Tensor page_table;
  /// `[batch]`; each sequence's keys, those of its query tokens included.
  Tensor seq_lens;
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
  std::string_view kv_layout = "NHD";
  /// `[batch + 1]` offsets of packed tokens.
  std::optional<Tensor> cu_seqlens{};
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  std::optional<std::int64_t> max_query_len{};
  /// int32 `[...]`. Bit j says whether the token sees its sequence's query token j. A packed
  /// sequence of more than 32 tokens ignores it, and is causal.
  std::optional<Tensor> draft_mask{};
  /// Of the logits. By default `head_dim ** -0.5`.
  std::optional<double> softmax_scale{};
  /// Of `q`.
  Scale q_scale = 1.0;
  /// Of `k_cache`.
  Scale k_scale = 1.0;
  /// Of `v_cache`.
  Scale v_scale = 1.0;
  /// Of `out`, so the result is divided by it.
  Scale out_scale = 1.0;
  /// `[heads]`; a logit that joins each row's denominator.
  std::optional<Tensor> sinks{};
  /// The most keys that a token sees, its own included.
  std::optional<std::int64_t> sliding_window{};
  /// Turns each key's logit x into `soft_cap * tanh(x / soft_cap)`.
  std::optional<double> soft_cap{};
  /// Shaped like `q`, in any of its three dtypes, and may be `q`. By default in the dtype of `q`,
  /// or in bf16 for fp8. Python allocates it if it is absent.
  Tensor out;
  /// float32 `[..., heads]`; receives the natural log of each row's denominator.
  std::optional<Tensor> lse{};
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto", "hopper" or "portable".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Causal attention of each sequence's last tokens over its cache.
///
/// Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
/// must be in the cache already; see `append_kv`.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
/// value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
/// `[batch, kv_heads]`.
void paged_attention(const PagedAttentionArgs& args, Stream stream = nullptr);
Plan explain(const PagedAttentionArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const PagedAttentionArgs& args,
                                    const std::optional<Target>& target = {});

struct AppendKvArgs {
  /// `[..., kv_heads, head_dim]` in bf16 or fp16, with a query's leading axes.
  Tensor k;
  /// Like `k`.
  Tensor v;
  /// As for `paged_attention`; updated in place.
  Tensor k_cache;
  /// Like `k_cache`.
  Tensor v_cache;
  /// `[batch, columns]`.
  std::optional<Tensor> page_table{};
  /// `[batch]`, the new tokens included.
  std::optional<Tensor> seq_lens{};
  /// `[batch + 1]` offsets of packed tokens.
  std::optional<Tensor> cu_seqlens{};
  /// `[...]`; each token's `page * page_size + place in the page`.
  std::optional<Tensor> slot_mapping{};
  /// A token with this slot, or one outside the cache, is skipped.
  std::int64_t pad_slot_id = -1;
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
  std::string_view kv_layout = "NHD";
  /// What `k` is divided by: a number, or a float32 tensor that broadcasts to `[kv_heads]`. 8-bit
  /// caches saturate.
  Scale k_scale = 1.0;
  /// Likewise, for `v`.
  Scale v_scale = 1.0;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
};

/// Writes new tokens' keys and values into their pages, rounded to the cache's dtype.
///
/// Say where either with the `page_table`, `seq_lens` and `cu_seqlens` of the `paged_attention`
/// call that follows, or with `slot_mapping`.
void append_kv(const AppendKvArgs& args, Stream stream = nullptr);
Plan explain(const AppendKvArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const AppendKvArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
