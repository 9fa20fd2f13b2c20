"""Several tokens a sequence: chains, trees, and the engines' own calls."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import BF16, CPU_BACKENDS, F32, FLOATS, copied, ints, shifted
from ssu import GPU_BACKENDS, check, make_call, make_ragged, op, tied, with_snapshots

BACKENDS = CPU_BACKENDS + GPU_BACKENDS


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 4, 5, 9, 16])
def test_chains_with_snapshots(backend, tokens, state):
    call = make_call((2, tokens), head_dim=72, state=state, gated=True)
    check(backend, with_snapshots(call, 2, tokens + 1))


def test_largest_state_and_most_tokens(backend):
    check(backend, make_call((1, 16), 2, 1024, 256, 1))


def test_a_chain_has_the_bits_of_single_steps(backend):
    backend.skip_unless_available()
    call = make_call((2, 5), gated=True)
    chain, steps = copied(call, backend.device), copied(call, backend.device)
    backend.run(op, chain)
    for t in range(5):
        backend.run(op, steps | {n: steps[n][:, t] for n in ("x", "dt", "B", "C", "z", "out")})
    assert torch.equal(chain["out"], steps["out"])
    assert torch.equal(chain["state"], steps["state"])


def test_empty_sequence_among_others(backend):
    check(backend, make_ragged([3, 0, 5]))
    check(backend, make_ragged([3, 0, 5], slots=6, dst_state_batch_indices=ints([5, 4, 3])))


def test_rows_that_no_sequence_owns_are_zero(backend):
    call = make_call((16,), slots=2, cu_seqlens=ints([2, 5, 11]))
    for name in ("x", "B", "C"):
        call[name][:2] = call[name][11:] = torch.nan
    check(backend, call)


def test_packed_rows_without_any_sequence(backend):
    check(backend, make_ragged([], spare_rows=3, slots=1))


def test_offsets_and_lengths_are_clamped(backend):
    check(backend, make_call((30,), slots=3, cu_seqlens=ints([-5, 20, 24, 2**40], torch.int64)))
    check(backend, make_ragged([3, 1, 2], cache_steps=2))
    check(backend, make_ragged([1, 0, 2], cache_steps=1))


def test_offsets_out_of_order_stay_in_bounds(backend):
    backend.skip_unless_available()
    call = make_call((12,), slots=6, cu_seqlens=ints([9, 2, -3, 100, 4]))
    padded = torch.full((20, 4, 64), 7.0, dtype=BF16, device=backend.device)
    live = copied(call, backend.device) | {"out": padded[4:16]}
    backend.run(op, live)
    assert (padded[:4] == 7).all() and (padded[16:] == 7).all()
    assert torch.equal(live["state"][4:].cpu(), call["state"][4:])


def test_accepted_counts_are_clamped_to_the_table(backend):
    table = torch.arange(1, 21).view(5, 4).int()
    call = make_ragged([4, 1, 2, 3, 4], slots=21, state_batch_indices=table)
    check(backend, call | {"num_accepted_tokens": ints([0, 9, -4, 4, 2])})


def test_a_snapshot_goes_to_the_row_of_its_slot_by_default(backend):
    call = make_call((3, 2), slots=5, state_batch_indices=ints([2, 4, 0]))
    check(backend, with_snapshots(call, 3, 2))


def test_trees(backend):
    parents = [[7, 0, 0, 1, 1, 2, 5, 3], [-1, -1, 1, 0, 9, 5, -8, 2], list(range(-1, 7))]
    call = make_call((3, 8), state=BF16, gated=True, retrieve_parent_token=ints(parents))
    check(backend, call | {"out": call["x"]})
    check(backend, with_snapshots(call, 3, 8) | {"intermediate_state_indices": ints([2, -1, 0])})


def engine_views(tokens, heads, head_dim, dstate, groups):
    """A mixer's decode inputs: slices of its projection, and weights expanded with stride 0."""
    inner, shared = heads * head_dim, groups * dstate
    projection = torch.randn(tokens, 2 * inner + 2 * shared + heads).to(BF16)
    _, x, B, C, dt = projection.split([inner, inner, shared, shared, heads], dim=1)
    mixed_out = torch.full((tokens + 5, inner), torch.nan, dtype=BF16)  # Prefill rows lie beside.
    return {
        "x": x.view(tokens, heads, head_dim),
        "dt": tied(dt, head_dim),
        "A": tied(-torch.rand(heads) * 4, head_dim, dstate),
        "B": B.view(tokens, groups, dstate),
        "C": C.view(tokens, groups, dstate),
        "D": tied(torch.randn(heads).to(BF16), head_dim),
        "z": None,
        "dt_bias": tied(torch.randn(heads).to(BF16), head_dim),
        "dt_softplus": True,
        "out": mixed_out[5:].view(tokens, heads, head_dim),
    }


ENGINE_SHAPES = [(16, 64, 128, 2), (12, 128, 256, 1)]  # The second's rows miss 16 bytes.


def vllm_pool(slots, shape, dtype, conv_elements):
    """A page holds the conv state, then the SSM state, then padding. Page 0 is the null block."""
    size = shape[0] * shape[1] * shape[2]
    pages = torch.randn(slots, conv_elements + size + 40).to(dtype)
    pages[0] = torch.nan
    return pages[:, conv_elements : conv_elements + size].unflatten(1, shape[:3])


@pytest.mark.parametrize(("state", "conv_elements"), [(F32, 1536), (BF16, 1536), (F32, 1530)])
@pytest.mark.parametrize("shape", ENGINE_SHAPES, ids=str)
class TestVllm:
    def test_decode(self, backend, shape, state, conv_elements):
        table = ints([[3, 9], [1, 9], [0, 9], [0, 9]])[:, :1]
        call = engine_views(4, *shape) | {
            "state": vllm_pool(4, shape, state, conv_elements),
            "state_batch_indices": table,
            "dst_state_batch_indices": table,
            "pad_slot_id": 0,
        }
        check(backend, call)

    def test_verify(self, backend, shape, state, conv_elements):
        table = ints([[1, 2, 3, 4], [8, 7, 0, 0], [5, 6, 0, 9], [0, 0, 0, 0]])
        call = engine_views(12, *shape) | {
            "state": vllm_pool(10, shape, state, conv_elements),
            "state_batch_indices": table,
            "dst_state_batch_indices": table,
            "num_accepted_tokens": ints([3, 1, 2, 1]),
            "cu_seqlens": ints([0, 4, 5, 9, 9]),
            "pad_slot_id": 0,
        }
        check(backend, call)


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("shape", ENGINE_SHAPES, ids=str)
def test_sglang_verify(backend, shape, tree):
    call = engine_views(16, *shape)
    call |= {name: call[name].unflatten(0, (4, 4)) for name in ("x", "dt", "B", "C", "out")}
    call |= {
        "state": torch.randn(2, 4, *shape[:3])[1],  # One layer of its pool.
        "state_batch_indices": ints([3, 1, -1, -1, 2])[:4],
        "disable_state_update": True,
        "intermediate_state_indices": ints([0, 1, 4, 4]),
        "cache_steps": 4,
        "retrieve_parent_token": ints([[0, 0, 0, 1], [0, 0, 1, 1]] * 2) if tree else None,
    }
    check(backend, with_snapshots(call, 5, 4))


@st.composite
def random_calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))

    def maybe():
        return draw(st.booleans())

    batch, width = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 7, 16]))
    groups, slots = draw(st.integers(1, 3)), batch * width + batch
    inputs = draw(st.sampled_from(FLOATS))
    shape = {
        "heads": groups * draw(st.integers(1, 3)),
        "groups": groups,
        "head_dim": draw(st.integers(1, 130)),
        "dstate": draw(st.integers(1, 32).map(lambda n: 8 * n) | st.integers(1, 256)),
        "state": draw(st.sampled_from(FLOATS)),
        "inputs": inputs,
        "weights": inputs if maybe() else F32,
        "mamba1": maybe() and maybe(),
        "gated": maybe(),
        "slots": slots,
    }
    if maybe():
        lengths = draw(st.lists(st.integers(0, width + 1), min_size=batch, max_size=batch))
        call = make_ragged(lengths, draw(st.integers(0, 2)), cache_steps=width, **shape)
    else:
        call = make_call((batch, width), **shape)

    shuffled = torch.randperm(slots)
    shuffled[torch.rand(slots) < 0.15] = draw(st.sampled_from([-1, slots]))
    table, spare = shuffled[batch:].view(batch, width), shuffled[:batch]
    call |= {"state_batch_indices": table, "pad_slot_id": draw(st.sampled_from([-1, 0]))}
    if maybe():
        call["num_accepted_tokens"] = torch.randint(-1, width + 2, (batch,))
    call |= draw(
        st.sampled_from(
            [{}, {"disable_state_update": True}]
            + [{"dst_state_batch_indices": slots} for slots in (table, spare)]
        )
    )
    if maybe():
        call = with_snapshots(call, batch, width)
        call["intermediate_state_indices"] = torch.randperm(batch + 1)[:batch]
    if maybe():
        call["retrieve_parent_token"] = torch.randint(-2, width, (batch, width))
    if maybe() and maybe():
        call["state"] = shifted(call["state"], draw(st.sampled_from([1, 2, 4])))
    if maybe():
        call |= {"enable_pdl": True, "early_state_load": maybe()}
    return call


@given(random_calls())
def test_any_combination_of_features(backend, call):
    check(backend, call)
