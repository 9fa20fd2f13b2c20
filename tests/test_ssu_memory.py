"""Slots, views, and sizes that overflow something."""

import pytest
import torch

from harness import (
    BF16,
    CPU_BACKENDS,
    F16,
    F32,
    assert_rounds_to,
    copied,
    ints,
    restrided,
    shifted,
    tensors,
)
from plait.bench.reference import mamba_step
from ssu import (
    GPU_BACKENDS,
    check,
    expected_writes,
    make_call,
    make_ragged,
    op,
    tied,
    with_snapshots,
)

BACKENDS = CPU_BACKENDS + GPU_BACKENDS


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("pad", [-1, 0, 3])
def test_sentinel_slots(backend, dtype, pad):
    slots = ints([4, -1, 0, 6, 3, -7, 5, torch.iinfo(dtype).max, torch.iinfo(dtype).min], dtype)
    call = make_call((9,), slots=6, state_batch_indices=slots, pad_slot_id=pad)
    call["x"][1] = call["B"][3] = torch.nan  # Padding rows hold anything.
    check(backend, call)


def test_an_int64_slot_is_not_cut_to_32_bits(backend):
    check(backend, make_call((2,), state_batch_indices=ints([2**32 + 1, 0], torch.int64)))


def test_destinations(backend):
    sources, destinations = ints([1, 1, 2, 3, -1, 4, 9]), ints([5, 6, -1, 10, 7, 4, 0], torch.int64)
    call = make_call((7,), slots=10, state_batch_indices=sources, pad_slot_id=0)
    call["state"][[0, 5, 6, 7, 8]] = torch.nan
    check(backend, call | {"dst_state_batch_indices": destinations})


def test_destinations_without_sources(backend):
    check(backend, make_call((2,), slots=4, dst_state_batch_indices=ints([3, 2])))


def test_the_pad_id_means_nothing_without_indices(backend):
    check(backend, make_call(slots=5, pad_slot_id=0))


def test_duplicate_destinations_stay_in_bounds(backend):
    call = make_call(slots=5, state_batch_indices=ints([2, 2, 2]))
    live = copied(call, backend.device)
    backend.skip_unless_available()
    backend.run(op, live)
    assert torch.equal(live["state"].cpu()[[0, 1, 3, 4]], call["state"][[0, 1, 3, 4]])


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize("gap", [1, 2, 4, 64])
@pytest.mark.parametrize("axis", ["slot", "head", "row"])
def test_interleaved_pool_keeps_its_gaps(backend, axis, gap, state):
    call = make_call(head_dim=24, slots=5, state=state, state_batch_indices=ints([4, 0, 2]))
    row = 128 + gap * (axis == "row")
    head = 24 * row + gap * (axis == "head")
    call["state"] = restrided(call["state"], (4 * head + gap * (axis == "slot"), head, row, 1))
    check(backend, call)


def test_pool_with_heads_outermost(backend):
    call = make_call()
    check(backend, call | {"state": call["state"].transpose(0, 1).contiguous().transpose(0, 1)})


def every_argument():
    call = make_ragged([2, 3], slots=8, gated=True, state=F16, head_dim=16)
    return with_snapshots(call, 2, 3) | {
        "state_batch_indices": ints([[1, 2, 3], [4, 5, 6]]),
        "dst_state_batch_indices": ints([[1, 2, 3], [4, 5, 6]], torch.int64),
        "num_accepted_tokens": ints([2, 3]),
        "intermediate_state_indices": ints([1, 0]),
        "retrieve_parent_token": ints([[-1, 0, 0], [-1, 0, 0]]),
    }


@pytest.mark.parametrize("name", tensors(every_argument()))
def test_each_tensor_one_element_into_its_buffer(backend, name):
    call = every_argument()
    check(backend, call | {name: shifted(call[name])})


def test_every_stride_doubled(backend):
    call = every_argument()
    for name, tensor in tensors(call).items():
        if name not in ("state", "intermediate_states_buffer"):
            call[name] = restrided(tensor, [2 * stride for stride in tensor.stride()])
    check(backend, call)


def test_strides_of_axes_of_size_one_mean_nothing(backend):
    call = make_call((1, 1), 1, 8, 64, 1, gated=True, state_batch_indices=ints([0]))
    for name, tensor in tensors(call).items():
        strides = [
            s if n > 1 else 12345 for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        call[name] = tensor.as_strided(tensor.shape, strides)
    check(backend, call)


def test_slices_of_one_projection_with_row_stride_514(backend):
    call = make_call(heads=2, head_dim=64, groups=1, weights=BF16)
    z, x, B, C, dt = torch.randn(3, 514).to(BF16).split([128, 128, 128, 128, 2], dim=1)
    x, z = x.unflatten(1, (2, 64)), z.unflatten(1, (2, 64))
    call |= {"x": x, "z": z, "B": B[:, None], "C": C[:, None], "dt": tied(dt, 64)}
    check(backend, call)
    check(backend, call | {"out": x})


def test_broadcast_inputs(backend):
    call = make_call()
    check(backend, call | {name: call[name][:1].expand_as(call[name]) for name in ("x", "B", "dt")})


@pytest.mark.parametrize("lead", [(0,), (0, 4), (3, 0)], ids=str)
def test_empty_calls(backend, lead):
    destinations = ints([5, 4, 3][: lead[0]])
    check(backend, make_call(lead, slots=6, dst_state_batch_indices=destinations))


def test_last_slot_of_a_pool_past_2_to_the_31_elements(backend):
    backend.skip_unless_available()
    call = make_call((1,), slots=3, state=BF16, state_batch_indices=ints([2]))
    slots = 2**31 // call["state"][0].numel() + 3
    pool = torch.empty(slots, *call["state"].shape[1:], dtype=BF16, device=backend.device)
    pool[:3] = pool[-3:] = call["state"]
    last = ints([slots - 1]).to(backend.device)
    out = backend.run(
        op, copied(call, backend.device) | {"state": pool, "state_batch_indices": last}
    )

    (*_, y), (*_, state) = expected_writes(call)
    assert_rounds_to(out, y)
    assert_rounds_to(pool[-1], state)
    assert torch.equal(pool[-3:-1].cpu(), call["state"][:2])
    assert torch.equal(pool[:3].cpu(), call["state"])


def test_tokens_more_than_2_to_the_32_elements_apart(backend):
    backend.skip_unless_available()
    call = make_ragged([1, 2])
    far = torch.empty_strided((3, 4, 64), (2**31 + 256, 64, 1), dtype=BF16, device=backend.device)
    far.copy_(call["x"])
    backend.run(op, copied(call, backend.device) | {"x": far, "out": far})
    assert_rounds_to(far.contiguous(), expected_writes(call)[0][2])


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (65537, 1), (2050, 32)])
def test_more_sequences_than_a_grid_axis_holds(backend, batch, heads):
    backend.skip_unless_available()
    call = make_call((batch,), heads, 2, 8, 1)
    live = copied(call, backend.device)
    backend.run(op, live)
    operands = [call[name] for name in ("state", "x", "dt", "A", "B", "C", "D")]
    y, state = mamba_step(*operands, dt_bias=call["dt_bias"], dt_softplus=True)
    assert_rounds_to(live["out"], y)
    assert_rounds_to(live["state"], state)
