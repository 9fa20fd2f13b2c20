"""Calls of paged_attention, and a float64 model of what each should write."""

import itertools

import torch

import plait
from harness import BF16, FP8, INT8, Backend, assert_only_writes, copied, ints
from plait.bench.reference import attention, relative_error

op = plait.paged_attention

#: Plan parameters that split every tile as finely as can be, and that split none.
SPLIT = {"least_share": 1, "whole_cost": 0, "tolerance": -100}
WHOLE = {"whole_cost": 2**30}
GPU_BACKENDS = [Backend("cuda", "hopper"), Backend("cuda", "portable", {"native_fp8": 0})]


def stored(values, dtype):
    """int8 gets the whole of its range, for a scale of 1/40."""
    return (values * 40).round().clamp(-128, 127).to(dtype) if dtype == INT8 else values.to(dtype)


def random_tree(tokens):
    masks = []
    for token in range(tokens):
        parent = int(torch.randint(-1, token, ()))
        masks.append(1 << token | (masks[parent] if parent >= 0 else 0))
    return masks


def mask_words(masks):
    return torch.tensor(masks, dtype=torch.int64).int()


def make_call(
    lengths=(150, 0, 37, 700),
    tokens=None,
    heads=8,
    kv_heads=2,
    head_dim=64,
    page_size=32,
    *,
    cache=BF16,
    query=None,
    output=None,
    tree=False,
    sunk=False,
    spare_rows=0,
    **options,
):
    """`tokens` is None for decode, a number for fixed drafts, or a list for packed ones.

    Pages are shuffled. All that no token sees is poison: NaN in the cache, wild page numbers.
    """
    query = query or (cache if cache.itemsize == 2 else BF16)
    packed = isinstance(tokens, list)
    counts = tokens if packed else [1 if tokens is None else tokens] * len(lengths)
    lead = (len(lengths),) if tokens is None else (len(lengths), tokens)
    lead = (sum(tokens) + spare_rows,) if packed else lead
    columns = max([-(-length // page_size) for length in lengths], default=0) + 1
    pages = torch.randperm(sum(-(-length // page_size) for length in lengths) + 2).tolist()
    table = torch.randint(-(2**31), 2**31, (len(lengths), columns), dtype=torch.int32)
    caches = torch.full((2, len(pages), page_size, kv_heads, head_dim), torch.nan)
    window = options.get("sliding_window") or 2**30
    for row, length, count in zip(table, lengths, counts, strict=True):
        keys = torch.arange(max(length - count + 1 - window, 0), max(length, 0))
        for column in (keys // page_size).unique().tolist():
            row[column] = pages.pop()
        values = torch.randn(2, len(keys), kv_heads, head_dim)
        caches[:, row[keys // page_size].long(), keys % page_size] = values
    k_cache, v_cache = stored(caches.nan_to_num(9) if cache == INT8 else caches, cache)

    call = {
        "q": (2 * torch.randn(*lead, heads, head_dim)).to(query),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": table,
        "seq_lens": ints(lengths),
        "sinks": torch.randn(heads) * 3 + 3 if sunk else None,
        "out": torch.full((*lead, heads, head_dim), torch.nan).to(
            output or (BF16 if query == FP8 else query)
        ),
        "lse": torch.full((*lead, heads), torch.nan),
    }
    if cache == INT8:
        call |= {"k_scale": 1 / 40, "v_scale": 1 / 40}
    if packed:
        call["cu_seqlens"] = ints([0, *itertools.accumulate(tokens)])
    if tree:
        masks = [random_tree(count) if count <= 32 else [0] * count for count in counts]
        call["draft_mask"] = mask_words([*itertools.chain(*masks), *[0] * spare_rows]).view(lead)
    return call | options


def every_argument(cache=FP8, head_dim=64):
    scales = {name: torch.rand(4, 2) + 0.5 for name in ("q_scale", "k_scale", "v_scale")}
    options = {"sliding_window": 200, "soft_cap": 5.0, "out_scale": torch.tensor([0.5, 2.0])}
    shape = {"tokens": [3, 0, 40, 9], "lengths": (150, 9, 65, 700), "spare_rows": 2}
    heads = {"head_dim": head_dim, "cache": cache}
    return make_call(**shape, **heads, tree=True, sunk=True, **scales, **options)


def visibility(length, count, masks, window):
    """[count, length], as docs/paged_attention.md says."""
    past = length - count
    visible = torch.zeros(count, length, dtype=torch.bool)
    for token, row in enumerate(visible):
        if masks is None:
            row[max(past + token + 1 - window, 0) : max(past + token + 1, 0)] = True
            continue
        drafts = [past + j for j in range(count) if masks[token] >> j & 1]
        ancestors = [key for key in drafts if key < past + token]
        history = [*range(max(past - window, 0), past), *ancestors]
        seen = history[max(len(history) + 1 - window, 0) :] + drafts[len(ancestors) :]
        row[[key for key in seen if key >= 0]] = True
    return visible


def expected_results(call):
    """The output and the log-sum-exp, sequence by sequence."""
    get, q, table = call.get, call["q"], call["page_table"]
    caches = [call[name].double() for name in ("k_cache", "v_cache")]
    if get("kv_layout") == "HND":
        caches = [cache.transpose(1, 2) for cache in caches]
    pages, page_size, kv_heads, head_dim = caches[0].shape
    caches = [torch.cat([cache, cache.new_zeros(1, *cache.shape[1:])]) for cache in caches]
    rows = q.double().flatten(0, -3)
    if get("cu_seqlens") is None:
        bounds = [i * (q.shape[1] if q.ndim == 4 else 1) for i in range(len(table) + 1)]
    else:
        bounds = call["cu_seqlens"].clamp(0, len(rows)).tolist()

    def scale(name, sequence, repeats=1):
        values = torch.as_tensor(get(name, 1.0), dtype=torch.float64).expand(len(table), kv_heads)
        return values[sequence].repeat_interleave(repeats)[:, None]

    out, lse = torch.zeros_like(rows), torch.full_like(rows[..., 0], -torch.inf)
    group = q.shape[-2] // kv_heads
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        if end <= first:
            continue
        length = min(max(int(call["seq_lens"][sequence]), 0), table.shape[1] * page_size)
        masked = get("draft_mask") is not None and end - first <= 32
        masks = call["draft_mask"].flatten()[first:end].tolist() if masked else None
        visible = visibility(length, end - first, masks, get("sliding_window") or 2**30)
        keys = visible.any(0).nonzero()[:, 0]
        entries = table[sequence].long()[keys // page_size]
        entries = entries.where((entries >= 0) & (entries < pages), pages)
        k, v = (cache[entries, keys % page_size] for cache in caches)
        y, lse[first:end] = attention(
            rows[first:end] * scale("q_scale", sequence, group),
            k * scale("k_scale", sequence),
            v * scale("v_scale", sequence),
            visible[:, keys],
            get("softmax_scale") or head_dim**-0.5,
            get("sinks"),
            get("soft_cap"),
        )
        out[first:end] = y / scale("out_scale", sequence, group)
    return out.view(q.shape), lse.view(q.shape[:-1])


def within_rounding(cache):
    """Each weight is rounded to 16 bits, and the result to its own dtype, by half an eps at most.
    Every row is held to that alone, so that none can hide among the others."""

    def compare(result, reference, name):
        if name.startswith("lse"):
            return torch.testing.assert_close(result.double(), reference, rtol=1e-5, atol=1e-4)
        kind = torch.finfo(result.dtype)
        weights = torch.finfo(BF16 if cache == BF16 else torch.float16)
        reference = reference.clamp(kind.min, kind.max)
        size = reference.norm(dim=-1)
        subnormal = kind.smallest_normal * kind.eps / 2 * reference.shape[-1] ** 0.5
        allowed = (kind.eps + weights.eps) / 2 * size + subnormal * (size > 0)
        wrong = ~((result.double() - reference).norm(dim=-1) <= allowed)
        error = relative_error(result, reference)
        assert not wrong.any(), (
            f"{name} is off by {error:.2g}, in rows {wrong.nonzero()[:8].tolist()}"
        )
        return None

    return compare


def assert_right(call, live):
    out, lse = expected_results(call)
    writes = [("out", ..., out), *([("lse", ..., lse)] if call.get("lse") is not None else [])]
    live = {name: live[name] for name in call}
    assert_only_writes(call, live, writes, within_rounding(call["k_cache"].dtype))


def run(backend, call, **tuning):
    """Returns the call's copy on the device, after the call."""
    backend.skip_unless_available()
    live = copied(call, backend.device)
    tuned = Backend(backend.device, backend.algorithm, backend.tuning | tuning)
    assert tuned.run(op, live) is live["out"]
    return live


def check(backend, call, **tuning):
    """Runs the call. It must write exactly what the model says."""
    live = run(backend, call, **tuning)
    assert_right(call, live)
    return live
