"""What several adapters need."""

from plait._native import Tensor

#: The most tokens of a sequence that a decode step takes.
STEP_TOKENS = 16


def refuse(lacking: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} was given; expected it left out, as plait has no {lacking}")


def require_own_backend(backend: str) -> None:
    if backend not in ("auto", "flashinfer"):
        raise ValueError(f"backend is {backend!r}; expected 'auto' or 'flashinfer'")


def require_no_grad(**tensors: Tensor | None) -> None:
    import torch

    for name, tensor in tensors.items():
        if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad; expected torch.no_grad(), as this is forward only"
            )


def require_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(axes)}]")


def require_rows(name: str, tensor: Tensor | None, axis: str, count: int) -> None:
    if tensor is not None and tensor.shape[:1] != (count,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{axis}={count}, ...]")


def require_indices(name: str, tensor: Tensor | None) -> None:
    """For a vector that an adapter computes with before the operation can check it."""
    import torch

    if tensor is None:
        return
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        given = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} is {given}; expected a PyTorch tensor of int32 or int64")
    require_rank(name, tensor, "entries")


def require_offsets(name: str, offsets: Tensor | None) -> None:
    require_indices(name, offsets)
    if offsets is None or len(offsets) == 0:
        given = "None" if offsets is None else "empty"
        raise ValueError(f"{name} is {given}; expected [sequences + 1]")


def packed(batch: int, length: int, **tensors: Tensor | None) -> dict[str, Tensor]:
    """Those that are given, with their two leading axes made one."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        if tensor.shape[:2] != (batch, length):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected [{batch}, {length}, ...]"
            )
    return {name: tensor.flatten(0, 1) for name, tensor in given.items()}


def row_offsets(batch: int, length: int, beside: Tensor) -> Tensor:
    import torch

    return torch.arange(batch + 1, device=beside.device) * length


def starts_of_runs(seq_idx: Tensor) -> Tensor:
    """Packed offsets of each row's runs of one id. Counting them waits for the GPU."""
    import torch

    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]


def slots_of_rows(offsets: Tensor, batch: int, length: int) -> dict[str, Tensor]:
    """The options that give each row's initial state to its first sequence."""
    starts = offsets[:-1].long()
    return {
        "state_batch_indices": (starts // max(length, 1)).clamp(max=batch - 1),
        "has_initial_state": (starts % max(length, 1) == 0) & (starts < batch * length),
    }
