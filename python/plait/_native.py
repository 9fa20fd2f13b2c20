"""Loads the C++ library, and carries calls to it."""

import contextlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

#: A PyTorch tensor, a NumPy array, or anything else that exports DLPack.
Tensor: TypeAlias = Any


@contextlib.contextmanager
def _cuda_left_unstarted() -> Iterator[None]:
    # Importing tvm_ffi asks PyTorch whether there is a GPU. Unless told to ask NVML, PyTorch starts
    # the driver to find out, and no forked child can use CUDA after that.
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    preset = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not preset:
            del os.environ[name]


with _cuda_left_unstarted():
    import tvm_ffi

library: Any = tvm_ffi.load_module(Path(__file__).with_name("libplait_binding.so"))

_nvidia = importlib.util.find_spec("nvidia")
for _root in (_nvidia and _nvidia.submodule_search_locations) or ():
    for _wheel in ("cu13", "cuda_nvrtc"):
        library.add_compiler_folder(os.path.join(_root, _wheel, "lib"))


def _export(name: str, value: Any, written: bool) -> Any:
    if not hasattr(value, "__dlpack__"):
        return value
    try:
        if getattr(getattr(value, "flags", None), "writeable", True):
            tvm_ffi.from_dlpack(value)
            return value
        exported = tvm_ffi.from_dlpack(value.__dlpack__(max_version=(1, 0)))
    except (BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{name} cannot be exported through DLPack: {reason}") from None
    if written:
        raise ValueError(f"{name} is read-only; expected a writable array")
    return exported


def bind(function: Callable[..., Any], written: Sequence[str]) -> Callable[[Sequence[Any]], None]:
    """The native operation behind `function`. It takes that function's arguments, in order."""
    native = getattr(library, function.__name__)
    names = tuple(inspect.signature(function).parameters)

    def call(arguments: Sequence[Any]) -> None:
        try:
            native(*arguments)
        except (BufferError, RuntimeError) as error:
            # tvm-ffi asks for DLPack's old form, in which NumPy will not export a read-only array
            # (every `broadcast_to` is one), and it does not say which argument it failed on.
            named = zip(names, arguments, strict=True)
            exported = [_export(name, value, name in written) for name, value in named]
            if not isinstance(error, BufferError):
                raise
            native(*exported)

    return call


def empty_like(name: str, tensor: Tensor) -> Tensor:
    """A dense output for a call that was given none, from the framework that `tensor` is of."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    if numpy and isinstance(tensor, numpy.ndarray):
        return numpy.empty(tensor.shape, tensor.dtype)
    raise TypeError(
        f"{name} is {type(tensor).__name__}; expected a PyTorch tensor or a NumPy array, "
        "or any DLPack tensor together with out"
    )


@contextlib.contextmanager
def tuned(**parameters: int) -> Iterator[None]:
    """Overrides the planner's tile parameters on this thread, for sweeps and tests."""
    library.set_tuning(len(parameters), *(part for pair in parameters.items() for part in pair))
    try:
        yield
    finally:
        library.set_tuning(0)


def inspect_call(action: str, target: str | None, call: Callable[[], object]) -> Any:
    """Makes the operation that `call` reaches plan, list or compile instead of run."""
    library.set_action(action, target)
    try:
        call()
        return library.take_answer()
    finally:
        library.set_action("run", None)
