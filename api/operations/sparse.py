from api.declare import (
    INTEGER,
    Argument,
    Family,
    Operation,
    indices,
    tensor,
)
from api.operations.attention import (
    CU_SEQLENS,
    K_CACHE,
    KV_LAYOUT,
    MAX_QUERY_LEN,
    PAGE_TABLE,
    SCALES,
    Q,
)
from api.operations.common import WORKSPACE, algorithm, enable_pdl, out

_SEQ_LENS = indices("seq_lens", "`[batch]`; each sequence's tokens, its query tokens included.")
_RUN_LENGTH = Argument("run_length", INTEGER, "The tokens in a run, from 1 to 64.")
_POSITIONS = indices(
    "positions",
    "`[...]`; the last token that each query may see, or -1 for none. By default the queries are "
    "their sequence's last tokens.",
    None,
)

SELECT_RUNS = Operation(
    "select_runs",
    "selection::Op",
    "attention",
    """Picks the runs of tokens that each query is to attend to in `sparse_attention`.

    A run's score is the sum over heads of `relu(q . k)`, with the run's pooled key. A query gets
    the `top_k` best of the complete runs up to its position. Of equal scores, the earlier run wins.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
    """,
    [
        tensor("q", "`[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3; the indexer's queries."),
        tensor(
            "k_cache", "`[pages, page_size, head_dim]` in the dtype of `q`; a key for each run."
        ),
        PAGE_TABLE,
        _SEQ_LENS,
        _RUN_LENGTH,
        Argument("top_k", INTEGER, "The most runs that a query gets."),
        CU_SEQLENS,
        MAX_QUERY_LEN,
        _POSITIONS,
        out("int32 `[..., top_k]`; receives the runs in ascending order, and then -1."),
        WORKSPACE,
        algorithm("portable"),
        enable_pdl(),
    ],
    positional="q k_cache page_table seq_lens",
    allocate="empty_runs(q, top_k)",
)

SPARSE_ATTENTION = Operation(
    "sparse_attention",
    "sparse::Op",
    "attention",
    """Attention of each query over its own runs of a paged cache, and its unfinished last run.

    Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
    must be in the cache already; see `append_kv`.

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
    value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
    `[batch, kv_heads]`.
    """,
    [
        Q,
        K_CACHE,
        tensor("v_cache", "Like `k_cache`, with a last axis of `value_dim`."),
        PAGE_TABLE,
        _SEQ_LENS,
        indices(
            "runs",
            "`[..., top_k]`, in any order. Run r starts at token `r * run_length`. One that is "
            "negative, repeated or past the query's position adds nothing.",
        ),
        _RUN_LENGTH,
        tensor(
            "gate",
            "Shaped like `out`, in bf16 or fp16. The result is multiplied by its sigmoid.",
            None,
        ),
        KV_LAYOUT,
        CU_SEQLENS,
        MAX_QUERY_LEN,
        _POSITIONS,
        *SCALES,
        out(
            "`[..., heads, value_dim]` in bf16 or fp16. By default in the dtype of `q`, or in bf16 "
            "for fp8."
        ),
        WORKSPACE,
        algorithm("hopper", "portable"),
        enable_pdl(),
    ],
    positional="q k_cache v_cache page_table seq_lens runs",
    allocate="empty_values(q, v_cache)",
)

FAMILY = Family(
    "sparse",
    "Attention over runs of tokens that an indexer picks. docs/sparse_attention.md gives the "
    "maths, shapes and limits.",
    operations=[SELECT_RUNS, SPARSE_ATTENTION],
)
