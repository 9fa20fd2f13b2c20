// Written by `python -m api` from api/operations. Edit those, not this.
//
// Attention over runs of tokens that an indexer picks. docs/sparse_attention.md gives the maths,
// shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

struct SelectRunsArgs {
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3; the indexer's queries.
  Tensor q;
  /// `[pages, page_size, head_dim]` in the dtype of `q`; a key for each run.
  Tensor k_cache;
  /// `[batch, columns]`; each sequence's pages, in order.
  Tensor page_table;
  /// `[batch]`; each sequence's tokens, its query tokens included.
  Tensor seq_lens;
  /// The tokens in a run, from 1 to 64.
  std::int64_t run_length;
  /// The most runs that a query gets.
  std::int64_t top_k;
  /// `[batch + 1]` offsets of packed tokens.
  std::optional<Tensor> cu_seqlens{};
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  std::optional<std::int64_t> max_query_len{};
  /// `[...]`; the last token that each query may see, or -1 for none. By default the queries are
  /// their sequence's last tokens.
  std::optional<Tensor> positions{};
  /// int32 `[..., top_k]`; receives the runs in ascending order, and then -1. Python allocates it
  /// if it is absent.
  Tensor out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto" or "portable".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Picks the runs of tokens that each query is to attend to in `sparse_attention`.
///
/// A run's score is the sum over heads of `relu(q . k)`, with the run's pooled key. A query gets
/// the `top_k` best of the complete runs up to its position. Of equal scores, the earlier run wins.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
void select_runs(const SelectRunsArgs& args, Stream stream = nullptr);
Plan explain(const SelectRunsArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SelectRunsArgs& args,
                                    const std::optional<Target>& target = {});

struct SparseAttentionArgs {
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3.
  Tensor q;
  /// `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8.
  Tensor k_cache;
  /// Like `k_cache`, with a last axis of `value_dim`.
  Tensor v_cache;
  /// `[batch, columns]`; each sequence's pages, in order.
  Tensor page_table;
  /// `[batch]`; each sequence's tokens, its query tokens included.
  Tensor seq_lens;
  /// `[..., top_k]`, in any order. Run r starts at token `r * run_length`. One that is negative,
  /// repeated or past the query's position adds nothing.
  Tensor runs;
  /// The tokens in a run, from 1 to 64.
  std::int64_t run_length;
  /// Shaped like `out`, in bf16 or fp16. The result is multiplied by its sigmoid.
  std::optional<Tensor> gate{};
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.
  std::string_view kv_layout = "NHD";
  /// `[batch + 1]` offsets of packed tokens.
  std::optional<Tensor> cu_seqlens{};
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  std::optional<std::int64_t> max_query_len{};
  /// `[...]`; the last token that each query may see, or -1 for none. By default the queries are
  /// their sequence's last tokens.
  std::optional<Tensor> positions{};
  /// Of the logits. By default `head_dim ** -0.5`.
  std::optional<double> softmax_scale{};
  /// Of `q`.
  Scale q_scale = 1.0;
  /// Of `k_cache`.
  Scale k_scale = 1.0;
  /// Of `v_cache`.
  Scale v_scale = 1.0;
  /// `[..., heads, value_dim]` in bf16 or fp16. By default in the dtype of `q`, or in bf16 for fp8.
  /// Python allocates it if it is absent.
  Tensor out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto", "hopper" or "portable".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Attention of each query over its own runs of a paged cache, and its unfinished last run.
///
/// Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
/// must be in the cache already; see `append_kv`.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
/// value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
/// `[batch, kv_heads]`.
void sparse_attention(const SparseAttentionArgs& args, Stream stream = nullptr);
Plan explain(const SparseAttentionArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const SparseAttentionArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
