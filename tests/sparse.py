"""Calls of select_runs and sparse_attention, and float64 models of what each should write."""

import itertools

import torch

import plait
from attention import stored, within_rounding
from harness import BF16, FP8, INT8, Backend, assert_only_writes, copied, ints
from plait.bench.reference import attention, run_scores, selected_keys


def batch_of(lengths, tokens, spare_rows):
    """The leading axes, and the arguments that describe the batch. `tokens` is None for decode, a
    number for fixed drafts, or a list for packed ones."""
    call = {"seq_lens": ints(lengths)}
    if isinstance(tokens, list):
        call["cu_seqlens"] = ints([0, *itertools.accumulate(tokens)])
        return (sum(tokens) + spare_rows,), call
    return (len(lengths),) if tokens is None else (len(lengths), tokens), call


def paged(entries, page_size, *row):
    """Shuffled pages with that many random rows for each sequence, and their table. The rest is
    poison: NaN in the cache, wild page numbers."""
    counts = [-(-count // page_size) for count in entries]
    pages = torch.randperm(sum(counts) + 2)
    shape = len(entries), max(counts, default=0) + 1
    table = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    cache = torch.full((len(pages), page_size, *row), torch.nan)
    for own, mine, count in zip(table, pages[2:].split(counts), entries, strict=True):
        own[: len(mine)] = mine
        index = torch.arange(count)
        cache[mine[index // page_size], index % page_size] = torch.randn(count, *row)
    return cache, table


def gathered(cache, entries, index):
    """Rows of a sequence. A page outside the pool reads as zeros."""
    pages = entries.long()[index // cache.shape[1]]
    live = (pages >= 0) & (pages < len(cache))
    rows = cache.new_zeros(len(index), *cache.shape[2:])
    rows[live] = cache[pages[live], index[live] % cache.shape[1]]
    return rows


def queries(call, capacity):
    """Each query's place among the flattened tokens, its sequence and its position."""
    q, sequences = call["q"], len(call["seq_lens"])
    if call.get("cu_seqlens") is None:
        bounds = [i * (q.shape[1] if q.ndim == 4 else 1) for i in range(sequences + 1)]
    else:
        bounds = call["cu_seqlens"].clamp(0, len(q)).tolist()
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        length = min(max(int(call["seq_lens"][sequence]), 0), capacity)
        for row in range(first, end):
            position = length - end + row
            if call.get("positions") is not None:
                position = min(int(call["positions"].flatten()[row]), length - 1)
            yield row, sequence, max(position, -1)


def select_call(
    lengths=(900, 0, 37, 2500),
    tokens=None,
    heads=4,
    head_dim=128,
    page_size=20,
    *,
    dtype=BF16,
    run_length=4,
    top_k=48,
    exact=True,
    spare_rows=0,
    **options,
):
    """With `exact`, elements are small integers: fp32 holds every score, and many are equal."""
    lead, call = batch_of(lengths, tokens, spare_rows)
    cache, table = paged([length // run_length for length in lengths], page_size, head_dim)
    q = torch.randn(*lead, heads, head_dim)
    call |= {
        "q": (q.round() if exact else q).to(dtype),
        "k_cache": (cache.round() if exact else cache).to(dtype),
        "page_table": table,
        "run_length": run_length,
        "top_k": top_k,
        "out": torch.full((*lead, top_k), 77, dtype=torch.int32),
    }
    return call | options


def scores_of(call):
    """Each query's place, and the scores of the runs that it may see."""
    cache, table, run_length = call["k_cache"].double(), call["page_table"], call["run_length"]
    q, keys = call["q"].double().flatten(0, -3), {}
    capacity = (table.shape[1] * cache.shape[1] + 1) * run_length - 1
    for row, sequence, position in queries(call, capacity):
        if sequence not in keys:
            length = min(int(call["seq_lens"][sequence]), capacity)
            keys[sequence] = gathered(
                cache, table[sequence], torch.arange(max(length, 0) // run_length)
            )
        yield row, run_scores(q[row, None], keys[sequence][: (position + 1) // run_length])[0]


def expected_runs(call):
    out = torch.full(call["out"].shape, -1, dtype=torch.int32)
    for row, scores in scores_of(call):
        best = scores.argsort(descending=True, stable=True)[: call["top_k"]]
        out.view(-1, call["top_k"])[row, : len(best)] = best.sort().values
    return out


def attend_call(
    lengths=(150, 0, 37, 900),
    tokens=None,
    heads=12,
    kv_heads=2,
    head_dim=64,
    page_size=32,
    *,
    value_dim=None,
    cache=BF16,
    query=None,
    run_length=4,
    top_k=40,
    noise=0.5,
    gated=True,
    spare_rows=0,
    **options,
):
    """A sequence's queries agree on their runs but for the `noise` in their scores."""
    query, value_dim = query or (cache if cache.itemsize == 2 else BF16), value_dim or head_dim
    output = BF16 if query == FP8 else query
    lead, call = batch_of(lengths, tokens, spare_rows)
    caches, table = paged(lengths, page_size, kv_heads, head_dim + value_dim)
    caches = stored(caches.nan_to_num(9) if cache == INT8 else caches, cache)
    call |= {
        "q": (2 * torch.randn(*lead, heads, head_dim)).to(query),
        "k_cache": caches[..., :head_dim],
        "v_cache": caches[..., head_dim:],
        "page_table": table,
        "runs": torch.full((*lead, top_k), -1, dtype=torch.int32),
        "run_length": run_length,
        "gate": 2 * torch.randn(*lead, heads, value_dim).to(output) if gated else None,
        "out": torch.full((*lead, heads, value_dim), torch.nan, dtype=output),
    }
    if cache == INT8:
        call |= {"k_scale": 1 / 40, "v_scale": 1 / 40}
    common = [torch.randn(length // run_length) for length in lengths]
    for row, sequence, position in queries(call, 2**30):
        scores = common[sequence][: (position + 1) // run_length]
        best = (scores + noise * torch.randn_like(scores)).argsort(descending=True)[:top_k]
        call["runs"].flatten(0, -2)[row, : len(best)] = best
    return call | options


def expected_output(call):
    """Query by query, each from its own keys alone."""
    get, table = call.get, call["page_table"]
    caches = [call[name].double() for name in ("k_cache", "v_cache")]
    if get("kv_layout") == "HND":
        caches = [cache.transpose(1, 2) for cache in caches]
    _, page_size, kv_heads, head_dim = caches[0].shape
    q, runs = call["q"].double().flatten(0, -3), call["runs"].flatten(0, -2)
    q_scale, k_scale, v_scale = (
        torch.as_tensor(get(name, 1.0), dtype=torch.float64).expand(len(table), kv_heads)
        for name in ("q_scale", "k_scale", "v_scale")
    )
    out = torch.zeros(call["out"].shape, dtype=torch.float64)
    for row, sequence, position in queries(call, table.shape[1] * page_size):
        keys = selected_keys(runs[row], position, call["run_length"])
        if len(keys) == 0:
            continue
        k, v = (gathered(cache, table[sequence], keys) for cache in caches)
        y = attention(
            q[row, None],
            k * (q_scale * k_scale)[sequence, :, None],
            v * v_scale[sequence, :, None],
            torch.ones(1, len(keys), dtype=torch.bool),
            get("softmax_scale") or head_dim**-0.5,
        )[0][0]
        if get("gate") is not None:
            y *= call["gate"].flatten(0, -3)[row].double().sigmoid()
        out.flatten(0, -3)[row] = y
    return out


def run(op, backend, call, **tuning):
    """Returns the call's copy on the device, after the call."""
    backend.skip_unless_available()
    live = copied(call, backend.device)
    tuned = Backend(backend.device, backend.algorithm, backend.tuning | tuning)
    assert tuned.run(op, live) is live["out"]
    return live


def assert_selected(call, live):
    def equal(result, reference, name):
        wrong = (result != reference).any(-1).nonzero()
        assert len(wrong) == 0, f"{name} differs in rows {wrong[:8].tolist()}"

    assert_only_writes(call, live, [("out", ..., expected_runs(call))], equal)


def assert_attended(call, live):
    """A row is NaN just where the model's is."""

    def compare(result, reference, name):
        poisoned = reference.isnan().any(-1)
        assert torch.equal(result.isnan().any(-1), poisoned), f"{name} has NaN in other rows"
        clean = (t.masked_fill(poisoned[..., None], 0) for t in (result, reference))
        within_rounding(call["k_cache"].dtype)(*clean, name)

    assert_only_writes(call, live, [("out", ..., expected_output(call))], compare)


def check_select(backend, call, **tuning):
    live = run(plait.select_runs, backend, call, **tuning)
    assert_selected(call, live)
    return live


def check_attend(backend, call, **tuning):
    live = run(plait.sparse_attention, backend, call, **tuning)
    assert_attended(call, live)
    return live
