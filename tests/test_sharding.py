"""Heads divided among ranks, as tensor parallelism divides them, give the whole layer's result."""

import pytest
import torch

import plait
from harness import BF16, F32, copied, ints
from layers import DeltaRule, Mamba2, expected_writes, run_separately
from plait.bench.reference import relative_error

HEADS, DIM, STATE, BATCH, EPS = 16, 16, 32, 2, 1e-6
# In bf16, the convolution's, the scan's and the norm's results are each rounded to 8 bits.
TOLERANCE = {F32: 1e-5, BF16: 1e-2}


def columns(*parts):
    """The columns of a rank, in parts that lie side by side. Each is (owned, all, width of one)."""
    start, indices = 0, []
    for owned, count, width in parts:
        indices += range(start + owned.start * width, start + owned.stop * width)
        start += count * width
    return indices


def shard(family, call, groups, rank, ranks):
    """A rank's call, and where its pools lie in the whole. Ranks in one group each copy it."""
    first_group = rank * groups // ranks
    heads = range(rank * HEADS // ranks, (rank + 1) * HEADS // ranks)
    gate, row = (heads, HEADS, 1), (heads, HEADS, DIM)
    key = range(first_group, first_group + max(groups // ranks, 1)), groups, STATE
    if family is Mamba2:
        channels, projection = columns(row, key, key), columns(row, row, key, key, gate)
        own = {name: call[name][heads] for name in ("A", "D", "dt_bias")}
        own["norm_weight"] = call["norm_weight"][columns(row)] if groups >= ranks else None
        own["conv_bias"] = call["conv_bias"][channels]
    else:
        channels, projection = columns(key, key, row), columns(key, key, row, row)
        own = {name: call[name][heads] for name in ("A_log", "dt_bias")}
        own |= {"ba": call["ba"][..., columns(gate, gate)], "conv_bias": None}
    pools = {"state": list(heads), "conv_state": channels}
    own |= {name: call[name][:, part] for name, part in pools.items()} | {
        "projection": call["projection"][..., projection],
        "conv_weight": call["conv_weight"][channels],
        "out": call["out"][..., columns(row)],
    }
    return call | own, pools


def fused(family, call):
    family.op(**call)


def prefill(family, call):
    """On a layer, as the engines' plug-ins do it."""
    names = ["conv_weight", "conv_bias", "conv_activation", "dt_bias", "norm_weight"]
    options = {name: call[name] for name in names} | {"norm_eps": EPS}
    if family is DeltaRule:
        layer = plait.GatedDeltaNetLayer(
            A_log=call["A_log"], key_dim=STATE, value_dim=DIM, **options
        )
    else:
        layer = plait.Mamba2Layer(A=call["A"], D=call["D"], head_dim=DIM, dstate=STATE, **options)
    memory = {"states": [call["state"]], "conv_states": [call["conv_state"]]}
    rows = {name: call[name].flatten(0, 1) for name in ("projection", "ba", "out") if name in call}
    offsets = (ints(range(BATCH + 1)) * call["out"].shape[1]).to(call["out"].device)
    layer.prefill(plait.Pool([layer], **memory, log_length=0), query_start_loc=offsets, **rows)


def unsharded(family, call):
    """The output and both pools in float64, from steps of a few tokens."""
    pools, outputs = {name: call[name].double() for name in ("state", "conv_state")}, []
    for first in range(0, call["out"].shape[1], 16):
        tokens = {n: call[n][:, first : first + 16] for n in ("projection", "ba") if n in call}
        (*_, out), *writes = expected_writes(family, call | tokens | pools)
        outputs.append(out)
        for name, index, value in writes:
            pools[name][index] = value
    return torch.cat(outputs, 1), pools


def all_reduced_norm(gated, weight, groups):
    """Each rank scales its channels by the sum of squares of all the ranks in its group."""
    sums = torch.stack([part.square().sum(-1, keepdim=True) for part in gated])
    means = sums.unflatten(0, (groups, -1)).sum(1) / (HEADS * DIM // groups)
    scales = (means + EPS).rsqrt().repeat_interleave(len(gated) // groups, 0)
    return weight * torch.cat(list(torch.stack(gated) * scales), -1)


@pytest.mark.parametrize(
    ("device", "inputs", "ranks"),
    [
        *(("cpu", F32, ranks) for ranks in (2, 4, 8)),
        ("cpu", BF16, 8),
        pytest.param("cuda", BF16, 8, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize(("run", "tokens"), [(run_separately, 1), (fused, 3), (prefill, 70)])
@pytest.mark.parametrize(
    ("family", "groups"), [(Mamba2, 8), (Mamba2, 2), (Mamba2, 1), (DeltaRule, 8), (DeltaRule, 2)]
)
def test_shards_give_the_unsharded_result(family, groups, run, tokens, device, inputs, ranks):
    shape = (HEADS, DIM, STATE, groups) if family is Mamba2 else (groups, HEADS, STATE, DIM)
    call = family.make_call((BATCH, tokens), shape, inputs=inputs)
    if family is DeltaRule:
        call["conv_bias"] = None
    expected, pools = unsharded(family, call)

    outputs = []
    for rank in range(ranks):
        own, parts = shard(family, call, groups, rank, ranks)
        own = copied(own, device)
        run(family, own)
        outputs.append(own["out"].cpu().float())
        for name, part in parts.items():
            assert relative_error(own[name].cpu(), pools[name][:, part]) < TOLERANCE[inputs], name
    if own["norm_weight"] is None:
        result = all_reduced_norm(outputs, call["norm_weight"], groups)
    else:
        result = torch.cat(outputs, -1)
    assert relative_error(result, expected) < TOLERANCE[inputs]
