"""Float64 references. They share nothing with the kernels."""

from collections.abc import Iterable
from typing import Any

import torch


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """‖result - reference‖ / ‖reference‖. NaN if the result holds one."""
    difference = float((result.double() - reference).norm())
    return difference and difference / max(float(reference.norm()), 1e-300)


def worst_error(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    errors = [relative_error(result, reference) for result, reference in pairs]
    return float(torch.tensor(errors).max())  # Python's max would drop a NaN.


def _step_size(
    dt: torch.Tensor, bias: torch.Tensor | None, softplus: bool, limit: tuple[float, float] | None
) -> torch.Tensor:
    dt = dt.double() if bias is None else dt.double() + bias.double()
    if softplus:
        dt = torch.logaddexp(dt, torch.zeros_like(dt))
    return dt if limit is None else dt.clamp(*limit)


def _readout(
    y: torch.Tensor, x: torch.Tensor, D: torch.Tensor | None, z: torch.Tensor | None
) -> torch.Tensor:
    if D is not None:
        y = y + D.double() * x
    return y if z is None else y * z.double() * torch.sigmoid(z.double())


def mamba_step(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token: the output and the new state, for `state` of `[..., heads, head_dim, dstate]`."""
    x, dt = x.double(), _step_size(dt, dt_bias, dt_softplus, dt_limit)
    heads_per_group = x.shape[-2] // B.shape[-2]
    B, C = (v.double().repeat_interleave(heads_per_group, -2).unsqueeze(-2) for v in (B, C))
    state = state.double() * torch.exp(A.double() * dt[..., None]) + (dt * x)[..., None] * B
    return _readout((state * C).sum(-1), x, D, z), state


def mamba_scan(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One Mamba-2 sequence, token by token, from CPU tensors shaped as for `ssd_prefill`."""
    x, dt = x.double(), _step_size(dt, dt_bias, dt_softplus, dt_limit)
    tokens, heads, head_dim = x.shape
    groups, dstate = B.shape[1:]
    by_group = (groups, heads // groups, head_dim)
    # NumPy's calls cost a fraction of PyTorch's, and there may be 128K rounds of them.
    decays = torch.exp(A.double() * dt).view(tokens, *by_group[:2], 1, 1).numpy()
    inputs = (dt[..., None] * x).reshape(tokens, *by_group, 1).numpy()
    Bs, Cs = B.double()[:, :, None, None, :].numpy(), C.double()[:, :, None, :, None].numpy()
    state, y = state.double().clone(memory_format=torch.contiguous_format), x.new_empty(x.shape)
    running, sums = state.view(*by_group, dstate).numpy(), y.view(tokens, *by_group, 1).numpy()
    for t in range(tokens):
        running *= decays[t]
        running += inputs[t] * Bs[t]
        sums[t] = running @ Cs[t]
    return _readout(y, x, None if D is None else D.reshape(heads, -1), z), state


def causal_conv1d(
    past: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `past` of `[..., channels, history]` and `x` of `[..., channels, tokens]`: the outputs,
    and all the inputs in order."""
    inputs = torch.cat([past.double(), x.double()], -1)
    tokens, width = x.shape[-1], weight.shape[1]
    first = past.shape[-1] - (width - 1)
    y = torch.zeros_like(inputs[..., :tokens])
    for i in range(width):
        y += weight[:, i, None].double() * inputs[..., first + i : first + i + tokens]
    if bias is not None:
        y += bias[:, None].double()
    return y if activation is None else y * torch.sigmoid(y), inputs


def delta_rule_operands(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    alpha: torch.Tensor | None = None,
    log_alpha: torch.Tensor | None = None,
    a: torch.Tensor | None = None,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    lower_bound: float | None = None,
    beta: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
) -> tuple[torch.Tensor, ...]:
    """q, k, v, alpha and beta as the recurrence takes them, each `[..., heads, channels or 1]`."""

    def by_channel(values: torch.Tensor, rank: int) -> torch.Tensor:
        return values.double() if values.dim() == rank else values.double()[..., None]

    q, k = (t.double().repeat_interleave(v.shape[-2] // k.shape[-2], -2) for t in (q, k))
    if use_qk_l2norm:
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    if a is not None:
        a = by_channel(a, v.dim()) + (0 if dt_bias is None else by_channel(dt_bias, 2))
        rate = 1 if A_log is None else A_log.double().exp()[:, None]
        softplus = torch.logaddexp(a, torch.zeros_like(a))
        log_alpha = -rate * softplus if lower_bound is None else lower_bound * (rate * a).sigmoid()
    if log_alpha is not None:
        alpha = log_alpha.double().exp()
    if b is not None:
        beta = beta_scale * b.double().sigmoid()
    ones = torch.ones_like(k[..., :1])
    gates = (ones if gate is None else by_channel(gate, v.dim()) for gate in (alpha, beta))
    return q * (k.shape[-1] ** -0.5 if scale is None else scale), k, v.double(), *gates


def delta_rule_step(state: torch.Tensor, **operands: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """One token: the output and the new state, for `state` of `[..., heads, V, K]`."""
    q, k, v, alpha, beta = delta_rule_operands(**operands)
    state = state.double() * alpha[..., None, :]
    written = beta * (v - (state * k[..., None, :]).sum(-1))
    state = state + written[..., None] * k[..., None, :]
    return (state * q[..., None, :]).sum(-1), state


def delta_rule_scan(state: torch.Tensor, **operands: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence, token by token, from CPU tensors shaped as for `gated_delta_rule_prefill`."""
    # NumPy, as in `mamba_scan`.
    q, k, v, alpha, beta = (t[..., None].numpy() for t in delta_rule_operands(**operands))
    state = state.double().clone(memory_format=torch.contiguous_format)
    y = torch.empty(v.shape, dtype=torch.float64)
    running, outputs = state.numpy(), y.numpy()
    for t in range(len(v)):
        running *= alpha[t].mT
        running += beta[t] * (v[t] - running @ k[t]) * k[t].mT
        outputs[t] = running @ q[t]
    return y[..., 0], state


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
    soft_cap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence's output and log-sum-exp. `q` is [tokens, heads, dim], `k` and `v` are
    [keys, kv_heads, dim], and `visible` is [tokens, keys]."""
    grouped = q.double().unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("tngd,knd->tngk", grouped, k.double()) * scale
    if soft_cap is not None:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    logits = logits.masked_fill(~visible[:, None, None], -torch.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double().view(k.shape[1], -1))
    weights = (logits - lse[..., None]).exp().masked_fill(logits == -torch.inf, 0)
    return torch.einsum("tngk,knd->tngd", weights, v.double()).flatten(1, 2), lse.flatten(1)


def gated_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    group_size: int | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    norm_before_gate: bool = False,
) -> torch.Tensor:
    gate: torch.Tensor | float = 1.0
    if z is not None:
        gate = torch.sigmoid(z.double()) * (z.double() if activation == "silu" else 1)
    before, after = (1.0, gate) if norm_before_gate else (gate, 1.0)
    groups = (x.double() * before).unflatten(-1, (-1, group_size or x.shape[-1]))
    y: torch.Tensor = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(
        -2
    ) * after
    return y if weight is None else y * weight.double()


def quantized(states: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """As int16 or int8, with a scale for each row."""
    scales = states.float().abs().amax(-1) / torch.iinfo(dtype).max
    return (states / scales[..., None]).nan_to_num().round().to(dtype), scales


def run_scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """[tokens, runs], from an indexer's [tokens, heads, dim] and its pooled keys [runs, dim]."""
    products = torch.einsum("thd,rd->thr", q.double(), k.double())
    return products.where(products > 0, 0).sum(1)


def selected_keys(runs: torch.Tensor, position: int, run_length: int) -> torch.Tensor:
    """The keys of one query's listed runs and of its unfinished run, up to its position."""
    keys = torch.arange(max(position + 1, 0))
    run = keys // run_length
    return keys[torch.isin(run, runs) | (run == (position + 1) // run_length)]
