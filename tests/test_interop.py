"""NumPy arrays, and the adapters with other libraries' signatures."""

import inspect

import numpy
import pytest
import torch

import plait
from harness import F16, F32, assert_only_writes, assert_refused, assert_rounds_to, copied, ints
from ssu import expected_writes, make_call, make_ragged, op, with_snapshots, without_head_axis

flashinfer = plait.compat.flashinfer.selective_state_update
mamba_ssm = plait.compat.mamba_ssm.selective_state_update


def as_numpy(call):
    return {name: v.numpy() if torch.is_tensor(v) else v for name, v in call.items()}


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_numpy_arrays_read_only_ones_too(dtype):
    call = make_call(state=dtype, inputs=dtype, state_batch_indices=ints([2, 0, 1]))
    live = copied(call)
    arrays = as_numpy(live) | {"pad_slot_id": numpy.int64(-1)}
    arrays["A"] = numpy.broadcast_to(arrays["A"][:, :1, :1], arrays["A"].shape)
    assert op(**arrays) is arrays["out"]
    assert_only_writes(call, live, expected_writes(call))


def test_numpy_views_that_run_backwards():
    call = make_call(inputs=F32)
    arrays = as_numpy(copied(call)) | {"out": None}
    for name in ("state", "x", "B"):
        arrays[name] = numpy.flip(numpy.flip(arrays[name], (0, 1)).copy(), (0, 1))
    (*_, y), *states = expected_writes(call)
    assert_rounds_to(torch.from_numpy(op(**arrays)), y)
    assert_rounds_to(torch.from_numpy(arrays["state"].copy()), torch.stack([s for *_, s in states]))

    pool = numpy.ones((3, 4, 6))
    plait.reset_states(pool[::-1, ::-1, 4::-2], None, numpy.array([0]), numpy.array([False]))
    assert (pool[:2] == 1).all() and (pool[2] == [0, 1] * 3).all()


@pytest.mark.parametrize("name", ["state", "out"])
def test_a_read_only_array_is_never_written(name):
    arrays = as_numpy(make_call(inputs=F32))
    arrays[name].flags.writeable = False
    with pytest.raises(ValueError, match=f"{name} is read-only"):
        op(**arrays)
    assert numpy.isnan(arrays["out"]).all()


def test_an_array_that_dlpack_cannot_carry_is_named():
    arrays = as_numpy(make_call(inputs=F32))
    with pytest.raises(TypeError, match=r"B cannot be exported through DLPack: .*byte order"):
        op(**arrays | {"B": arrays["B"].astype(">f4")})


def test_adapters_keep_their_peers_parameters_in_order():
    shared = "state x dt A B C D z dt_bias dt_softplus state_batch_indices"
    assert " ".join(inspect.signature(mamba_ssm).parameters) == shared
    assert " ".join(inspect.signature(flashinfer).parameters) == (
        f"{shared} pad_slot_id state_scale out disable_state_update intermediate_states_buffer "
        "intermediate_state_indices intermediate_state_scales rand_seed philox_rounds cache_steps "
        "algorithm dst_state_batch_indices cu_seqlens num_accepted_tokens backend"
    )


@pytest.mark.parametrize("adapter", [flashinfer, mamba_ssm])
@pytest.mark.parametrize("layout", ["mamba2", "mamba1", "no group axis"])
def test_adapters_take_positional_calls(device, adapter, layout):
    mamba1 = layout == "mamba1"
    call = make_call(heads=1 if mamba1 else 4, groups=1, mamba1=mamba1, gated=True)
    slots = ints([2, -1 if adapter is mamba_ssm else 1, 0])
    call = (without_head_axis(call) if mamba1 else call) | {"state_batch_indices": slots}
    live = copied(call, device)
    given = live | {name: live[name][:, 0] for name in "BC" if layout == "no group axis"}
    live["out"].copy_(adapter(*(given[name] for name in inspect.signature(mamba_ssm).parameters)))
    assert_only_writes(call, live, expected_writes(call))


def test_flashinfer_drafts(device):
    table = ints([[1, 2, 3], [4, 5, 0]])
    ragged = make_ragged([3, 2], slots=6, cache_steps=3, num_accepted_tokens=ints([2, 1]))
    ragged |= {"state_batch_indices": table, "dst_state_batch_indices": table, "pad_slot_id": 0}
    fixed = with_snapshots(make_call((2, 3), disable_state_update=True, cache_steps=3), 2, 3)
    for call in (ragged, fixed | {"intermediate_state_indices": ints([1, 0])}):
        live = copied(call, device)
        assert flashinfer(**live, algorithm="async_horizontal") is live["out"]
        assert_only_writes(call, live, expected_writes(call))


@pytest.mark.parametrize(
    "change",
    [
        {"backend": "cake"},
        {"algorithm": "diagonal"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_flashinfer_arguments_that_cannot_be_honoured(change):
    assert_refused(flashinfer, make_call() | change, ValueError, f"^{next(iter(change))} ")


def test_explain_takes_an_adapter():
    assert plait.explain(flashinfer, **make_call(), target="sm_80").algorithm == "simple"
