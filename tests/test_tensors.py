"""Tensors that are not what they seem, and views that overlap."""

import ctypes

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from harness import assert_refused, assert_same_bytes, copied, tensors
from test_torch_ops import CALLS, every_case, function_of


@every_case
def test_lazy_negation_is_refused_in_every_argument(case):
    call = CALLS[case](3)
    before = copied(call)
    for name, tensor in tensors(call).items():
        if tensor.dtype != torch.bool:
            with pytest.raises(ValueError, match=f"^{name} is negated lazily"):
                function_of(case)(call | {name: torch._neg_view(tensor)})
    assert_same_bytes(before, call)


def test_the_imaginary_part_of_a_conjugate(device):
    x = torch.full((2, 1), 1j, device=device).conj().imag
    with pytest.raises(ValueError, match=r"x is negated lazily.*x\.resolve_neg\(\)"):
        plait.gated_rms_norm(x, out=torch.empty(2, 1, device=device))
    assert plait.gated_rms_norm(x.resolve_neg()).max() < -0.99


@pytest.mark.parametrize("offset", [0, 64, 1 << 22])
def test_a_view_of_freed_storage(device, offset):
    weight = torch.ones(offset + 64, device=device)[offset:]
    weight.untyped_storage().resize_(0)
    with pytest.raises((ValueError, TypeError), match=r"^weight "):
        plait.gated_rms_norm(torch.ones(2, 64, device=device), weight)


@pytest.mark.filterwarnings("ignore:.*FakeTensor")
@pytest.mark.parametrize("offset", [0, 64])
def test_a_view_of_fake_storage(offset):
    with torch._subclasses.FakeTensorMode():
        weight = torch.ones(offset + 64)[offset:]
    for fake in (weight, torch.ones(offset + 64, device="meta")[offset:]):
        with pytest.raises((ValueError, TypeError), match=r"^weight "):
            plait.gated_rms_norm(torch.ones(2, 64), fake)


class Exporter:
    """Hands over an array with another major version or other flags."""

    def __init__(self, array, major=1, flags=0):
        self.array, self.major, self.flags = array, major, flags

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        ctypes.c_uint32.from_address(managed).value = self.major
        ctypes.c_uint64.from_address(managed + 24).value = self.flags
        return capsule


def test_an_exported_copy_is_read_but_never_written():
    x, out, copied_flag = numpy.ones((2, 8), "float32"), numpy.zeros((2, 8), "float32"), 2
    with pytest.raises(ValueError, match=r"^out is exported as a copy, so writes would be lost"):
        plait.gated_rms_norm(x, out=Exporter(out, flags=copied_flag))
    assert not out.any()
    plait.gated_rms_norm(Exporter(x, flags=copied_flag), out=Exporter(out))
    numpy.testing.assert_allclose(out, 1, rtol=1e-6)


def test_another_major_version_of_dlpack():
    x = numpy.ones((2, 8), "float32")
    with pytest.raises(
        TypeError, match=r"^x is exported as DLPack 2\.\d+; expected major version 1"
    ):
        plait.gated_rms_norm(Exporter(x, major=2), out=x.copy())


def test_rows_with_gaps_that_overlap(device):
    rows = torch.randn(9, 32, device=device)[:, :16]
    call = {"x": rows[:8], "out": rows[1:]}
    assert_refused(plait.gated_rms_norm, call, ValueError, "^out overlaps x")


@st.composite
def views(draw, buffer):
    """Slices of the buffer's axes, in any order and direction, of elements of any size."""
    view = buffer.view(draw(st.sampled_from(["uint8", "int16", "float32"])))
    for axis in range(view.ndim):
        start, step = draw(st.integers(0, 3)), draw(st.sampled_from([1, 2, 3, -1, -2]))
        view = view.swapaxes(0, axis)[start::step][: draw(st.integers(1, 6))].swapaxes(0, axis)
    return view.transpose(draw(st.permutations(range(view.ndim))))


@settings(max_examples=300)
@given(st.data())
def test_views_of_one_buffer_are_refused_exactly_if_they_share_a_byte(data):
    buffer = numpy.zeros((6, 5, 24), "uint8")
    first, second = data.draw(views(buffer)), data.draw(views(buffer))
    call = (first, second, numpy.array([0]), numpy.array([True]))
    if numpy.shares_memory(first, second):
        with pytest.raises(ValueError, match=r"^conv_states overlaps ssm_states"):
            plait.reset_states(*call)
    else:
        plait.reset_states(*call)
