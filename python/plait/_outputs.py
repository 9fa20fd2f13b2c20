"""Allocates what a call was not given, in the framework of its other tensors."""

import sys
from typing import Any

from plait._native import Tensor

_MOST_RUNS = 4096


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


def empty_runs(q: Tensor, top_k: int) -> Tensor:
    """For `select_runs`. If the arguments give it no shape, the call's checks name them."""
    torch = sys.modules.get("torch")
    sizes = (int, torch.SymInt) if torch else int
    width = top_k if isinstance(top_k, sizes) and 0 < top_k <= _MOST_RUNS else 0
    if torch and isinstance(q, torch.Tensor):
        return q.new_empty((*q.shape[:-2], width), dtype=torch.int32)
    like = empty_like("q", q)
    return sys.modules["numpy"].empty((*like.shape[:-2], width), "int32")


def empty_values(q: Tensor, v_cache: Tensor) -> Tensor:
    """Like `q`, and as wide as the values."""
    shaped = getattr(q, "ndim", 0) > 0 and getattr(v_cache, "ndim", 0) > 0
    if shaped and v_cache.shape[-1] != q.shape[-1]:
        q = new_rows("q", q, v_cache.shape[-1])
    return empty_like("q", q)


def new_workspace(beside: Tensor, size: int) -> Tensor:
    torch = sys.modules.get("torch")
    if torch and isinstance(beside, torch.Tensor):
        return torch.empty(size, dtype=torch.uint8, device=beside.device)
    if numpy := sys.modules.get("numpy"):
        return numpy.empty(size, numpy.uint8)
    raise ValueError(f"workspace is None; expected a uint8 tensor of at least {size} bytes")


def new_rows(name: str, tensor: Tensor, width: int) -> Tensor:
    """Like `tensor`, with a last axis of `width`."""
    if hasattr(tensor, "new_empty"):
        shape = [*tensor.shape]  # To slice a torch.Size, or to pass a sequence, is slower.
        shape[-1:] = [width]
        return tensor.new_empty(*shape)
    like = empty_like(name, tensor)
    return sys.modules["numpy"].empty((*like.shape[:-1], width), like.dtype)


def new_zeros(beside: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(beside, torch.Tensor):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=beside.device)
    if numpy is None or dtype == "bfloat16":
        raise TypeError(f"slots needs tensors of {dtype}; expected a layer with PyTorch's weights")
    return numpy.zeros(shape, dtype)
