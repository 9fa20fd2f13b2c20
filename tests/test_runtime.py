"""The kernel cache, the compiler, and processes. Each test has a cache of its own."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from harness import HAS_GPU, output_of, run_python, start_python

# NumPy keeps these processes quick to start.
PRECOMPILE = """
    import numpy, plait
    pool, slots = numpy.ones((2, 4)), numpy.zeros(1, "int32")
    try:
        print(plait.precompile("reset_states", pool, None, slots, slots, target="{target}"))
    except RuntimeError as error:
        print("refused:", error)
"""
STORED = "['reset::simple{.warps = 8}']\n"
NO_COMPILER = {"PLAIT_NVRTC": "/no/libnvrtc.so"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache with ' and é"
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(folder))
    return folder


def precompile(target="sm_90", **environment):
    return run_python(PRECOMPILE.format(target=target), **environment)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_eight_processes_fill_it_at_once(cache):
    processes = [start_python(PRECOMPILE.format(target="sm_90")) for _ in range(8)]
    assert [output_of(process) for process in processes] == [STORED] * 8
    assert [path.suffix for path in files(cache)] == [".kernel"]
    assert precompile(**NO_COMPILER) == STORED


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[: len(entry) // 2],
        lambda entry: b"",
        lambda entry: entry[:-100] + bytes([entry[-100] ^ 1]) + entry[-99:],
    ],
    ids=["truncated", "empty", "flipped"],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    precompile()
    (entry,) = files(cache)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    entry.with_name("0123.partial").write_bytes(whole[:99])  # Left by a writer that was killed.
    assert "NVRTC is missing" in precompile(**NO_COMPILER)
    assert precompile() == STORED
    assert entry.read_bytes() == whole


def test_an_entry_never_serves_another_key(cache):
    precompile("sm_80")
    (other,) = files(cache)
    precompile("sm_90")
    (entry,) = set(files(cache)) - {other}
    shutil.copy(other, entry)
    assert "NVRTC is missing" in precompile("sm_90", **NO_COMPILER)


def test_another_compilers_entry_serves(cache):
    precompile()
    (entry,) = files(cache)
    renamed = entry.rename(entry.with_name("12.0.kernel"))
    assert precompile() == STORED
    assert files(cache) == [renamed]


def test_the_default_folder(tmp_path):
    precompile(PLAIT_CACHE_DIR=None, XDG_CACHE_HOME=None, HOME=tmp_path)
    precompile(PLAIT_CACHE_DIR="", XDG_CACHE_HOME=tmp_path / "xdg", HOME=tmp_path)
    assert len(files(tmp_path / ".cache/plait")) == len(files(tmp_path / "xdg/plait")) == 1


def test_precompiling_into_a_folder_that_cannot_be_written_says_so(cache):
    cache.write_text("A file in the folder's place stops even root.")
    assert "cannot write the kernel cache" in precompile()
    assert "set PLAIT_CACHE_DIR" in precompile(PLAIT_CACHE_DIR=None, XDG_CACHE_HOME=None, HOME=None)


def test_a_missing_compiler_is_named():
    output = precompile(**NO_COMPILER)
    assert "install plait[cu13] or plait[cu12]" in output and "/no/libnvrtc.so" in output


def test_the_wheels_compiler_needs_nothing_from_a_toolkit():
    nvidia = importlib.util.find_spec("nvidia")
    if not nvidia or not any(Path(nvidia.submodule_search_locations[0]).glob("*/lib/libnvrtc.so*")):
        pytest.skip("needs NVRTC's wheel")
    source = PRECOMPILE.format(target="sm_90") + '    print(open("/proc/self/maps").read())'
    output = run_python(source, LD_LIBRARY_PATH=None, CUDA_HOME="/no/toolkit", PLAIT_NVRTC=None)
    loaded = {line.split()[-1] for line in output.splitlines() if "libnvrtc" in line}
    assert output.startswith(STORED) and len(loaded) == 2
    assert all(f"{os.sep}nvidia{os.sep}" in path for path in loaded)


def test_import_and_a_cpu_call_load_neither_pytorch_nor_cuda():
    source = """
        import sys, numpy, plait
        pool, slots = numpy.ones((2, 4)), numpy.zeros(1, "int32")
        plait.reset_states(pool, None, slots, slots)
        maps = open("/proc/self/maps").read()
        print(pool.sum(), "torch" in sys.modules, "libcuda" in maps, "nvrtc" in maps)
    """
    assert run_python(source) == "4.0 False False False\n"


def test_a_child_forked_after_a_threaded_call_can_call_and_start_cuda():
    source = f"""
        import os, signal, numpy, plait

        def zeroes_a_large_slot():
            pool, slots = numpy.ones((1, 1 << 20)), numpy.zeros(1, "int32")
            plait.reset_states(pool, None, slots, slots)
            return not pool.any()

        assert zeroes_a_large_slot()
        if os.fork() == 0:
            signal.alarm(100)
            assert zeroes_a_large_slot()
            if {HAS_GPU}:
                from harness import Backend
                from ssu import check, make_call
                check(Backend("cuda"), make_call())
            os._exit(0)
        print("child", os.wait()[1], zeroes_a_large_slot())
    """
    assert run_python(source, OMP_NUM_THREADS=2).endswith("child 0 True\n")


@pytest.mark.gpu
def test_a_precompiled_cache_serves_any_traffic_with_no_compiler(cache):
    prelude = """
        import plait
        from harness import BF16, Backend, copied, shifted
        from ssu import check, make_call, op
        shape = {"heads": 16, "head_dim": 16, "state": BF16}
    """
    run_python(prelude + '    plait.precompile(op, **copied(make_call(**shape), "cuda"))')
    before = files(cache)
    serve = """
        for lead in [(1,), (40,), (200,), (2, 3), (3, 16)]:
            call = make_call(lead, **shape)
            check(Backend("cuda"), call)
            check(Backend("cuda"), call | {name: shifted(call[name]) for name in ("state", "B")})
        try:
            check(Backend("cuda"), make_call(dstate=64, **shape))
        except RuntimeError as error:
            print(error)
    """
    output = run_python(prelude + serve, **NO_COMPILER)
    assert "the kernel cache has no usable ssu::simple{" in output
    assert ".dstate = 64" in output and "NVRTC is missing" in output
    assert files(cache) == before


@pytest.mark.gpu
def test_gpu_calls_work_with_a_cache_that_cannot_be_written(cache):
    cache.write_text("")
    source = """
        from harness import Backend
        from ssu import check, make_call
        for head_dim in (32, 64):
            check(Backend("cuda"), make_call(head_dim=head_dim))
    """
    assert run_python(source).count("plait: cannot write the kernel cache") == 1
