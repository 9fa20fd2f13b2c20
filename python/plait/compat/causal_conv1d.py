"""causal-conv1d 1.7's signatures, for PyTorch."""

from typing import Any

from plait import _conv
from plait._native import Tensor
from plait.compat import _shared

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name


def _require_separate_runs(seq_idx: Tensor, width: int) -> None:
    """There, a token sees each one in its window that has its id, across those of other ids too."""
    import torch

    starts = (seq_idx[:, 1:] != seq_idx[:, :-1]) & (seq_idx[:, 1:] >= 0)
    resumes = [
        (starts[:, back - 1 :] & (seq_idx[:, back:] == seq_idx[:, :-back])).any()
        for back in range(2, min(width, seq_idx.shape[1]))
    ]
    if resumes and torch.stack(resumes).any():
        raise ValueError(
            f"seq_idx returns to an id within a window of {width} tokens; expected each id's "
            "tokens to be adjacent"
        )


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`causal_conv1d.causal_conv1d_fn`, forward only. `seq_idx` waits for the GPU."""
    _shared.require_no_grad(x=x, weight=weight, bias=bias, initial_states=initial_states)
    _shared.require_rank("x", x, "batch", "channels", "length")
    _shared.require_rank("weight", weight, "channels", "width")
    batch, channels, length = x.shape
    options: dict[str, Any] = {
        "activation": _activation(activation),
        "initial_states": initial_states,
    }
    if not return_final_states and final_states_out is not None:
        raise ValueError("final_states_out was given without return_final_states; pass both")
    if seq_idx is None:
        if return_final_states and final_states_out is None:
            final_states_out = x.new_empty(batch, max(weight.shape[1] - 1, 0), channels).mT
        out = _conv.causal_conv1d_prefill(
            x.mT, weight, bias, final_states=final_states_out, **options
        ).mT
        return (out, final_states_out) if return_final_states else out

    _shared.refuse("final states of runs", return_final_states=bool(return_final_states))
    _shared.require_rank("seq_idx", seq_idx, "batch", "length")
    rows = _shared.packed(batch, length, x=x.mT, seq_idx=seq_idx)
    _require_separate_runs(seq_idx, weight.shape[1])
    offsets = _shared.starts_of_runs(seq_idx)
    if initial_states is not None:
        _shared.require_rows("initial_states", initial_states, "batch", batch)
        options |= _shared.slots_of_rows(offsets, batch, length)
    out = _conv.causal_conv1d_prefill(rows["x"], weight, bias, query_start_loc=offsets, **options)
    return out.masked_fill_(rows["seq_idx"][:, None] < 0, 0).unflatten(0, (batch, length)).mT


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d.causal_conv1d_update`."""
    _shared.refuse("circular states", cache_seqlens=cache_seqlens)
    options = {
        "activation": _activation(activation),
        "history": conv_state.shape[-1],
        "state_batch_indices": conv_state_indices,
    }
    if x.ndim != 3 or 0 < x.shape[2] <= _shared.STEP_TOKENS:
        return _conv.causal_conv1d_update(x, conv_state, weight, bias, **options)
    return _conv.causal_conv1d_prefill(
        x.mT, weight, bias, initial_states=conv_state, final_states=conv_state, **options
    ).mT
