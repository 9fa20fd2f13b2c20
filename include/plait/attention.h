// Attention over a paged cache. Each operation's page in docs/ gives the maths, shapes and limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

/// `...` stands for [batch], for [batch, T], or with `cu_seqlens` for [tokens].
struct PagedAttentionArgs {
  Tensor q;           ///< [..., heads, head_dim]
  Tensor k_cache;     ///< [pages, page_size, kv_heads, head_dim], or as `kv_layout` says
  Tensor v_cache;     ///< like k_cache
  Tensor page_table;  ///< [batch, pages of a sequence]
  Tensor seq_lens;    ///< [batch], the query tokens included
  std::string_view kv_layout = "NHD";
  std::optional<Tensor> cu_seqlens{};            ///< [batch + 1]
  std::optional<std::int64_t> max_query_len{};   ///< a hint for the plan, with cu_seqlens
  std::optional<Tensor> draft_mask{};            ///< int32 [...]
  std::optional<double> softmax_scale{};         ///< by default 1 / sqrt(head_dim)
  Scale q_scale = 1.0;                           ///< a tensor broadcasts to [batch, kv_heads]
  Scale k_scale = 1.0;                           ///< likewise
  Scale v_scale = 1.0;                           ///< likewise
  Scale out_scale = 1.0;                         ///< likewise
  std::optional<Tensor> sinks{};                 ///< [heads]
  std::optional<std::int64_t> sliding_window{};  ///< keys that a token sees, its own included
  std::optional<double> soft_cap{};
  Tensor out;                         ///< shaped like q, and may be q
  std::optional<Tensor> lse{};        ///< float32 [..., heads]
  std::optional<Tensor> workspace{};  ///< uint8 [at least the plan's workspace_bytes]
  std::string_view algorithm = "auto";
  bool enable_pdl = false;
};

/// Decode, draft tokens and prefill chunks, in any mix. Asynchronous on a GPU.
void paged_attention(const PagedAttentionArgs& args, Stream stream = nullptr);

/// Checks the call and plans it for `target`, by default the tensors' device. Reads no tensor, and
/// `args.workspace` may be absent.
Plan explain(const PagedAttentionArgs& args, const std::optional<Target>& target = {});

/// Fills the disk cache with every kernel this call can need at any batch size, number of tokens
/// and alignment, and returns their names.
std::vector<std::string> precompile(const PagedAttentionArgs& args,
                                    const std::optional<Target>& target = {});

/// Tokens go where `slot_mapping` says, or else at the ends of the sequences that `page_table` and
/// `seq_lens` describe.
struct AppendKvArgs {
  Tensor k;                              ///< [..., kv_heads, head_dim]
  Tensor v;                              ///< like k
  Tensor k_cache;                        ///< as for paged_attention, updated in place
  Tensor v_cache;                        ///< like k_cache
  std::optional<Tensor> page_table{};    ///< [batch, pages of a sequence]
  std::optional<Tensor> seq_lens{};      ///< [batch], the new tokens included
  std::optional<Tensor> cu_seqlens{};    ///< [batch + 1]
  std::optional<Tensor> slot_mapping{};  ///< [...]: page * page_size + token of the page
  std::int64_t pad_slot_id = -1;
  std::string_view kv_layout = "NHD";
  Scale k_scale = 1.0;  ///< a tensor broadcasts to [kv_heads]
  Scale v_scale = 1.0;  ///< likewise
  bool enable_pdl = false;
};

/// Writes new tokens' keys and values into their pages, in the cache's dtype.
void append_kv(const AppendKvArgs& args, Stream stream = nullptr);

Plan explain(const AppendKvArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const AppendKvArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
