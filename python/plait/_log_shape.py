"""The size of a log."""

from typing import Any

from plait._native import library


def log_shape(
    recurrence: str,
    heads: int,
    head_dim: int,
    dstate: int,
    groups: int,
    dtype: Any,
    *,
    length: int = 8,
) -> tuple[int, int, int]:
    """The shape of one slot's log, for deferred writes. A log of zeros is empty.

    Args:
        recurrence: `"mamba2"`, `"delta_rule"` or `"kda"`.
        heads: Of the state. For the delta rule, `head_dim` is V, `dstate` is K, and `groups`
            are key heads.
        dtype: PyTorch's or NumPy's, of the step's inputs. The log has it too.
        length: The most tokens that the log holds, up to 16. No step may have more.
    """
    size = getattr(dtype, "itemsize", None)
    if not isinstance(size, int):
        raise TypeError(f"dtype is {dtype!r}; expected a torch.dtype or a numpy.dtype")
    width: int = library.log_width(recurrence, heads, head_dim, dstate, groups, size, length)
    return groups, 1 + length, width
