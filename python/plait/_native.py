"""The C++ library, and the little that Python adds to a call of it."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

#: A PyTorch tensor, a NumPy array, or any other CPU tensor that exports DLPack.
Tensor: TypeAlias = Any
#: A tensor that the call may write.
Written: TypeAlias = Annotated[Tensor, "written"]

library: Any = importlib.import_module("plait._binding")

_nvidia = importlib.util.find_spec("nvidia")
for _root in (_nvidia and _nvidia.submodule_search_locations) or ():
    for _wheel in ("cu13", "cuda_nvrtc"):
        library.add_compiler_folder(os.path.join(_root, _wheel, "lib"))


def library_for(result: Tensor, *operands: Tensor | None) -> Any:
    """The library, or while PyTorch traces, the same functions as operators that it can record.

    If one of `operands` needs a gradient, a backward pass through what the call writes will raise.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return library
    # That flag is the whole process's, so another thread's NumPy call may see it.
    if torch.compiler.is_compiling() and isinstance(result, torch.Tensor):
        from plait.torch_ops import _operators

        return _operators
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and getattr(operand, "requires_grad", False):
                from plait.torch_ops import _guarded

                return _guarded
    return library


def empty_like(name: str, tensor: Tensor, *, same_order: bool = False) -> Tensor:
    """A dense output for a call that was given none, from the framework that `tensor` is of.

    fp8 gives bf16, since a result is quantised only on request.
    """
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        dtype = torch.bfloat16 if tensor.dtype is torch.float8_e4m3fn else None
        order = torch.preserve_format if same_order else torch.contiguous_format
        return torch.empty_like(tensor, dtype=dtype, memory_format=order)
    if numpy and isinstance(tensor, numpy.ndarray):
        return numpy.empty_like(tensor, order="K" if same_order else "C")
    raise TypeError(
        f"{name} is {type(tensor).__name__}; expected a PyTorch tensor or a NumPy array, "
        "or any DLPack tensor together with out"
    )


def empty_rows(projection: Tensor, state: Tensor) -> Tensor:
    """A fused layer's output. If the arguments give it no shape, the call's checks name them."""
    shape: Any = getattr(state, "shape", ())
    if len(shape) == 4 and getattr(projection, "ndim", 0) > 0:
        projection = projection[..., : shape[1] * shape[2]]
    return empty_like("projection", projection)


def new_workspace(beside: Tensor, size: int) -> Tensor:
    torch = sys.modules.get("torch")
    if torch and isinstance(beside, torch.Tensor):
        return torch.empty(size, dtype=torch.uint8, device=beside.device)
    if numpy := sys.modules.get("numpy"):
        return numpy.empty(size, numpy.uint8)
    raise ValueError(f"workspace is None; expected a uint8 tensor of at least {size} bytes")


@contextlib.contextmanager
def tuned(**parameters: int) -> Iterator[None]:
    """Overrides the planner's tile parameters on this thread, for sweeps and tests."""
    library.set_tuning(len(parameters), *(part for pair in parameters.items() for part in pair))
    try:
        yield
    finally:
        library.set_tuning(0)


@contextlib.contextmanager
def instead_of_running(action: str, target: str | None = None) -> Iterator[None]:
    """Makes this thread's operations check their arguments, and then only:

    - "explain": plan, for `library.last_plan()`;
    - "compile": compile the planned kernel into the disk cache;
    - "list": list what any traffic can need, for `library.last_kernels()`;
    - "precompile": list and compile that.
    """
    library.set_action(action, target)
    try:
        yield
    finally:
        library.set_action("run", None)
