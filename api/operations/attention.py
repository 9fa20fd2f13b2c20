from api.declare import (
    INTEGER,
    NUMBER,
    SCALE,
    TEXT,
    Argument,
    Family,
    Operation,
    indices,
    tensor,
    written,
)
from api.operations.common import WORKSPACE, algorithm, enable_pdl, out
from api.operations.sequences import pad_slot_id

Q = tensor("q", "`[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3.")
K_CACHE = tensor(
    "k_cache", "`[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8."
)
PAGE_TABLE = indices("page_table", "`[batch, columns]`; each sequence's pages, in order.")
SCALES = [
    Argument("softmax_scale", NUMBER, "Of the logits. By default `head_dim ** -0.5`.", None),
    Argument("q_scale", SCALE, "Of `q`.", 1.0),
    Argument("k_scale", SCALE, "Of `k_cache`.", 1.0),
    Argument("v_scale", SCALE, "Of `v_cache`.", 1.0),
]
KV_LAYOUT = Argument(
    "kv_layout",
    TEXT,
    '"NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`.',
    "NHD",
)
CU_SEQLENS = indices("cu_seqlens", "`[batch + 1]` offsets of packed tokens.", None)
MAX_QUERY_LEN = Argument(
    "max_query_len",
    INTEGER,
    "With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest "
    "kernel. By default, what is left if all other sequences have one token.",
    None,
)

PAGED_ATTENTION = Operation(
    "paged_attention",
    "attention::Op",
    "attention",
    """Causal attention of each sequence's last tokens over its cache.

    Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
    must be in the cache already; see `append_kv`.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
    value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
    `[batch, kv_heads]`.
    """,
    [
        Q,
        K_CACHE,
        tensor("v_cache", "Like `k_cache`."),
        PAGE_TABLE,
        indices("seq_lens", "`[batch]`; each sequence's keys, those of its query tokens included."),
        KV_LAYOUT,
        CU_SEQLENS,
        MAX_QUERY_LEN,
        indices(
            "draft_mask",
            "int32 `[...]`. Bit j says whether the token sees its sequence's query token j. A "
            "packed sequence of more than 32 tokens ignores it, and is causal.",
            None,
        ),
        *SCALES,
        Argument("out_scale", SCALE, "Of `out`, so the result is divided by it.", 1.0),
        tensor("sinks", "`[heads]`; a logit that joins each row's denominator.", None),
        Argument(
            "sliding_window", INTEGER, "The most keys that a token sees, its own included.", None
        ),
        Argument(
            "soft_cap",
            NUMBER,
            "Turns each key's logit x into `soft_cap * tanh(x / soft_cap)`.",
            None,
        ),
        out(
            "Shaped like `q`, in any of its three dtypes, and may be `q`. By default in the dtype "
            "of `q`, or in bf16 for fp8."
        ),
        written(
            "lse",
            "float32 `[..., heads]`; receives the natural log of each row's denominator.",
            None,
        ),
        WORKSPACE,
        algorithm("hopper", "portable"),
        enable_pdl(),
    ],
    positional="q k_cache v_cache page_table seq_lens",
    allocate='empty_like("q", q)',
    operator_order="q k_cache v_cache page_table seq_lens kv_layout cu_seqlens max_query_len "
    "draft_mask softmax_scale q_scale k_scale v_scale out_scale sinks sliding_window soft_cap out "
    "lse algorithm enable_pdl workspace",
)

APPEND_KV = Operation(
    "append_kv",
    "append::Op",
    "attention",
    """Writes new tokens' keys and values into their pages, rounded to the cache's dtype.

    Say where either with the `page_table`, `seq_lens` and `cu_seqlens` of the `paged_attention`
    call that follows, or with `slot_mapping`.
    """,
    [
        tensor("k", "`[..., kv_heads, head_dim]` in bf16 or fp16, with a query's leading axes."),
        tensor("v", "Like `k`."),
        written("k_cache", "As for `paged_attention`; updated in place."),
        written("v_cache", "Like `k_cache`."),
        indices("page_table", "`[batch, columns]`.", None),
        indices("seq_lens", "`[batch]`, the new tokens included.", None),
        CU_SEQLENS,
        indices(
            "slot_mapping", "`[...]`; each token's `page * page_size + place in the page`.", None
        ),
        pad_slot_id("A token with this slot, or one outside the cache, is skipped."),
        KV_LAYOUT,
        Argument(
            "k_scale",
            SCALE,
            "What `k` is divided by: a number, or a float32 tensor that broadcasts to "
            "`[kv_heads]`. 8-bit caches saturate.",
            1.0,
        ),
        Argument("v_scale", SCALE, "Likewise, for `v`.", 1.0),
        enable_pdl(),
        algorithm("simple", since=2),
    ],
    positional="k v k_cache v_cache page_table seq_lens",
)

FAMILY = Family(
    "attention",
    "Attention over a paged cache. docs/paged_attention.md gives the maths, shapes and limits.",
    operations=[PAGED_ATTENTION, APPEND_KV],
)
