"""Makes GPU calls with no GPU, to see what the host does. No kernel is compiled or run."""

import ctypes
import json
import os
import subprocess
import typing
from pathlib import Path

import torch

from harness import run_python


class Launch(typing.NamedTuple):
    kernel: str
    dependent: bool
    blocks: int
    cluster: int


class Stub:
    """From its making on, plait takes each of this process's tensors to be on the stub's GPU."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        pointer, name = ctypes.c_void_p, b"dlpack_exchange_api"
        unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
        wrap = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)
        real = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
            torch.Tensor.__dlpack_c_exchange_api__, name
        )
        self.library.disguise.restype = pointer
        torch.Tensor.__dlpack_c_exchange_api__ = wrap(("PyCapsule_New", ctypes.pythonapi))(
            self.library.disguise(pointer(real)), name, None
        )

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def launches(self):
        """Since the last time."""
        text = (ctypes.c_char * (1 << 16)).in_dll(self.library, "launches")
        lines, text.value = [line.split() for line in text.value.decode().splitlines()], b""
        return [Launch(name.removeprefix("plait_"), *map(int, rest)) for name, *rest in lines]


def on_stub(function, folder):
    """Runs `function(stub)` in a process whose driver is the stub. Returns its result as JSON."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    output = run_python(
        f"""
        import json, stub_driver, {function.__module__} as module
        print(json.dumps(module.{function.__name__}(stub_driver.Stub())))
        """,
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")])),
        PLAIT_NVRTC=library,
        PLAIT_CACHE_DIR=folder / "kernels",
    )
    return json.loads(output.splitlines()[-1])
