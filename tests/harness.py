"""What every operation's tests share. A call is a dict of keyword arguments, made on the CPU."""

import dataclasses
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from plait._native import instead_of_running, library, tuned

HAS_GPU = torch.cuda.is_available()
TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
SHARED_BYTES = {
    target: kib << 10 for target, kib in zip(TARGETS, [163, 99, 227, 227, 99], strict=True)
}
F32, BF16, F16 = FLOATS = torch.float32, torch.bfloat16, torch.float16
FP8, INT8 = torch.float8_e4m3fn, torch.int8
#: Plans read these only for some dtypes, shapes or GPUs. A Backend serves all of a module's calls,
#: so it leaves them out of the others. test_tuning.py has a call that reads each.
KNOBS_OF_SOME_CALLS = {"native_fp8", "units", "summary_units", "first_weight", "l2_prefetch"}


@dataclasses.dataclass(frozen=True)
class Backend:
    device: str
    algorithm: str = "auto"
    tuning: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return "-".join([self.device, self.algorithm, *(f"{k}{v}" for k, v in self.tuning.items())])

    @property
    def pipelined(self):
        return self.algorithm in ("vertical", "horizontal")

    @property
    def available(self):
        capability = torch.cuda.get_device_capability() if HAS_GPU else (0, 0)
        if self.algorithm in ("wgmma", "hopper"):
            return capability == (9, 0)
        return capability >= (9, 0) or not (self.pipelined or self.algorithm == "cluster")

    def skip_unless_available(self):
        if not self.available:
            pytest.skip(f"this GPU does not run {self.algorithm}")

    def run(self, op, call):
        options = {} if self.algorithm == "auto" else {"algorithm": self.algorithm}
        knobs = dict(self.tuning)
        while True:
            try:
                with tuned(**knobs):
                    return op(**call, **options)
            except ValueError as error:
                unread = re.match(r"tuning knob '(\w+)' is not read", str(error))
                if not unread or unread[1] not in KNOBS_OF_SOME_CALLS:
                    raise
                del knobs[unread[1]]


CPU_BACKENDS = [Backend("cpu"), Backend("cpu", tuning={"avx2": 0})]


def tensors(call):
    return {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}


def whole_storage(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copied(call, device="cpu"):
    """The same views, with the same strides, offsets and sharing, over copies of their storage."""
    storages, result = {}, dict(call)
    for name, tensor in tensors(call).items():
        key = tensor.untyped_storage().data_ptr()
        if key not in storages:
            storages[key] = whole_storage(tensor).to(device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        result[name] = view.set_(
            storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return result


def assert_same_bytes(call, other):
    for name, tensor in tensors(call).items():
        mine, theirs = whole_storage(tensor).cpu(), whole_storage(other[name]).cpu()
        assert torch.equal(mine, theirs), f"the storage of {name} differs"


def assert_rounds_to(result, reference, name="result"):
    """Each element is the float64 value, give or take fp32 arithmetic, then rounded once."""
    scale = float(reference.abs().max()) if reference.numel() else 0.0
    rounding = torch.finfo(result.dtype).eps / 2
    subnormal = torch.finfo(result.dtype).smallest_normal * rounding
    torch.testing.assert_close(
        result.cpu().double(),
        reference,
        rtol=rounding,
        atol=1e-5 * scale + subnormal,
        msg=lambda text: f"{name}: {text}",
    )


def assert_only_writes(before, after, writes, compare=assert_rounds_to):
    """`writes` lists (argument, index, float64 value). No other byte of any storage changed."""
    after = copied(after)
    for name, index, value in writes:
        compare(after[name][index], value, f"{name}[{index}]")
    for name, index, _ in writes:
        after[name][index] = before[name][index]
    assert_same_bytes(before, after)


def assert_refused(op, call, error, message):
    before = copied(call)
    with pytest.raises(error, match=message):
        op(**call)
    assert_same_bytes(before, call)


def restrided(tensor, strides, offset=0):
    """The same values in another layout, with poison in the gaps."""
    size = offset + 1 + sum((n - 1) * s for n, s in zip(tensor.shape, strides, strict=True))
    poison = torch.nan if tensor.is_floating_point() else 1
    view = torch.full((size,), poison, dtype=tensor.dtype).as_strided(tensor.shape, strides, offset)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    view[once] = tensor[once]
    return view


def shifted(tensor, elements=1):
    """The same view, that many elements into its buffer."""
    return restrided(tensor, tensor.stride(), elements)


def other_order(tensor):
    """The same values, with the last two axes swapped in memory."""
    return tensor.mT.contiguous().mT


def far_apart(tensor, device):
    """The same values, with more than 2^32 elements from the first of three rows to the last."""
    strides = (2**31 + 256, *tensor.contiguous().stride()[1:])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(
        tensor
    )


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def replayed(run, first, later):
    """Captures `run` on the call `first`, and replays it on the contents of `later`."""
    live = copied(first, "cuda")
    graph = captured(lambda: run(live))
    for name, tensor in tensors(later).items():
        live[name].untyped_storage().copy_(tensor.untyped_storage())
    graph.replay()
    return live


def listed_kernels(op, call, target):
    with instead_of_running("list", target):
        op(**call)
    return set(library.last_kernels())


def start_python(source, under=(), **environment):
    """Starts a fresh interpreter that can import the tests' modules. None unsets a variable."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    merged = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.Popen(
        [*under, sys.executable, "-c", textwrap.dedent(source)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
