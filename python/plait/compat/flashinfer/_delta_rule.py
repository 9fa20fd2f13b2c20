"""Gated DeltaNet's decode steps, for PyTorch."""

from typing import Any

from plait import _delta_rule
from plait._native import Tensor
from plait.compat import _shared


def _snapshots(buffer: Tensor | None, v: Tensor) -> dict[str, Any]:
    """FlashInfer keeps them by a sequence's place in the batch, not by its slot."""
    import torch

    if buffer is None:
        return {}
    if len(buffer) < len(v):
        raise ValueError(
            f"intermediate_states_buffer has {len(buffer)} rows; expected at least batch={len(v)}"
        )
    rows = torch.arange(len(v), device=v.device)
    return {"intermediate_states_buffer": buffer, "intermediate_state_indices": rows}


def _step(
    pool: Tensor, slots: Tensor | None, output: Tensor | None, skips_padding: bool, **operands: Any
) -> Tensor:
    """With `skips_padding`, the rows of `output` whose slot is negative keep their values. plait's
    step zeroes them, so they are put back from a copy."""
    before = output.clone() if skips_padding and output is not None else None
    out = _delta_rule.gated_delta_rule_update(
        pool, **operands, state_batch_indices=slots, out=output
    )
    if before is not None and slots is not None:
        sources = slots if slots.ndim == 1 else slots[:, 0]
        out.copy_(out.where(sources.view(-1, *[1] * (out.ndim - 1)) >= 0, before))
    return out


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_decode`, whose states are [K, V]."""
    _shared.require_rank("state", state, "batch", "heads", "key_dim", "value_dim")
    out, _ = gated_delta_rule_decode_pretranspose(
        q, k, v, state.mT, A_log, a, dt_bias, b, scale, output, use_qk_l2norm, backend=backend
    )
    return out, state


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose`, whose states are [V, K]."""
    _shared.require_own_backend(backend)
    if (state is None) == (initial_state is None):
        given = "neither was" if state is None else "both were"
        raise ValueError(f"of state and initial_state, {given} given; expected one")
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("one of initial_state and initial_state_indices was given; pass both")
    pool: Tensor = initial_state if state is None else state
    # There, only the drafts of an fp32 pool run on the kernel of `gated_delta_rule_mtp`.
    as_mtp = state is None and v.ndim == 4 and v.shape[1] > 1 and pool.dtype.itemsize == 4
    out = _step(
        pool, initial_state_indices, output, as_mtp, q=q, k=k, v=v, a=a, A_log=A_log,
        dt_bias=dt_bias, b=b, scale=scale, use_qk_l2norm=bool(use_qk_l2norm),
        dst_state_batch_indices=output_state_indices,
        disable_state_update=bool(disable_state_update),
        **_snapshots(intermediate_states_buffer, v),
    )  # fmt: skip
    return out, pool


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`flashinfer.gdn_decode.gated_delta_rule_mtp`.

    As there, by default no slot is written, and the padded rows of `output` keep their values,
    which costs a copy of it.
    """
    _shared.refuse(
        "replay in FlashInfer's format",
        cache_replayssm=cache_replayssm,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
    )
    if ssm_state_indices is not None:
        _shared.refuse("second table of destinations", output_state_indices=output_state_indices)
        output_state_indices = ssm_state_indices
    out = _step(
        initial_state,
        initial_state_indices,
        output,
        skips_padding=True,
        q=q,
        k=k,
        v=v,
        a=a,
        A_log=A_log,
        dt_bias=dt_bias,
        b=b,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm),
        dst_state_batch_indices=output_state_indices,
        disable_state_update=disable_state_update is None or bool(disable_state_update),
        retrieve_parent_token=verify_parents,
        **_snapshots(intermediate_states_buffer, v),
    )
    return out, initial_state
