"""Conversions for peers that take any mix of float dtypes. Each copies the tensor that it changes.

Whatever is not a PyTorch tensor of fp32, bf16 or fp16 stays as it is, for the operation to check.
"""

import sys
from typing import Any

from plait._native import Tensor


def is_float(tensor: Tensor | None) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return False
    return tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


def differ(first: Tensor, *others: Tensor | None) -> bool:
    return is_float(first) and any(
        getattr(other, "dtype", first.dtype) != first.dtype for other in others
    )


def converted(tensor: Tensor, dtype: Any) -> Tensor:
    """It keeps stride 0, which is what tells Mamba-2 from the slower Mamba-1."""
    if not is_float(tensor) or tensor.dtype == dtype:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.to(dtype).expand(tensor.shape)


def widened(tensor: Tensor) -> Tensor:
    return converted(tensor, sys.modules["torch"].float32) if is_float(tensor) else tensor


def mamba_weights(x: Tensor, *weights: Tensor | None) -> list[Tensor]:
    """Each in the dtype of `x` or in fp32, as the operations take dt, A, D and dt_bias."""
    dtype = getattr(x, "dtype", None)
    return [w if getattr(w, "dtype", dtype) == dtype else widened(w) for w in weights]
