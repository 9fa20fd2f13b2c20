"""Slow code that the compiler may quietly make, and that no result shows."""

import struct

import numpy
import pytest

from harness import run_python

CALLS = {
    "mamba": ("ssd", "[2100], heads=64"),
    "mamba, from bf16 states": ("ssd", "[64] * 8, heads=64, state=torch.bfloat16"),
    "delta, cut": ("test_delta_rule_prefill", "[4096], (16, 32, 128, 128)"),
    "delta, in pairs": (
        "test_delta_rule_prefill",
        "[64] * 8, (16, 32, 128, 128), initial_states=None",
    ),
    "attention": ("attention", "tokens=40, head_dim=128"),
    "attention, long heads": ("attention", "tokens=40, head_dim=256"),
}
COMPILE = """
    import torch
    from harness import assert_compiles
    from {} import make_call, op
    assert_compiles(op, [make_call({})], "{}")
"""
#: The opcodes that nvdisasm calls HGMMA and WARPGROUP, which is a wgmma's fence or wait.
PRODUCT, FENCE_OR_WAIT = 0x1F0, 0x1C5


def opcodes(entry):
    """From the executable section of the ELF file that follows a cache entry's key."""
    cubin = entry.read_bytes().partition(b"\0")[2]
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + i * size) for i in range(count))
    ((start, length),) = [section for flags, *section in sections if flags & 4]
    return numpy.frombuffer(cubin[start : start + length], "<u8")[::2] & 0x1FF


@pytest.mark.parametrize("name", CALLS)
def test_wgmmas_are_issued_in_runs(name, tmp_path):
    run_python(COMPILE.format(*CALLS[name], "sm_90"), PLAIT_CACHE_DIR=tmp_path)
    kernels = [code for code in map(opcodes, tmp_path.rglob("*.kernel")) if PRODUCT in code]
    assert kernels
    for code in kernels:
        # One that is issued alone has a fence and a wait of its own.
        assert (code == FENCE_OR_WAIT).sum() < (code == PRODUCT).sum()


def test_a_bulk_copy_on_sm_120_is_no_call_into_the_driver(tmp_path):
    run_python(COMPILE.format("ssu", "algorithm='vertical'", "sm_120"), PLAIT_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.rglob("*.kernel")
    assert b"__cuda_syscall" not in entry.read_bytes()
