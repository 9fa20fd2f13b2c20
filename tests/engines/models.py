"""Small layers as a checkpoint holds them, in float64, and requests that remember their tokens.

A request's outputs must be those of its whole history from a zero state. So the tests assume
nothing about what a pool holds: a state is right if every later step that starts from it is.
"""

import contextlib
import dataclasses
import functools
import multiprocessing

import torch
from torch.nn.functional import silu
from torch.utils._python_dispatch import TorchDispatchMode

import plait
from plait.bench import reference
from plait.integrations._engine import Announcer

HIDDEN = 48
# fp32 layers differ from float64 by their sums' roundings. In bf16, the projection, the
# convolution, the scan, the norm and the output are each rounded to 8 bits.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
#: A step's tensor cores take operands of 16 bits. tests/pools.py allows a GPU the same.
ON_TENSOR_CORES = 3e-5


def _random(*shape, scale=1.0):
    """Values that bf16 holds exactly."""
    return (torch.randn(shape) * scale).bfloat16().double()


def _convolved(x, weight, bias, dtype):
    """Its input and output are rounded to `dtype`, in which an engine stores them.

    A delta rule's first output is (q . k) v, normed. Where q . k is near 0, that rounding alone
    moves it by several per cent, whatever computes it.
    """
    past, x = x.new_zeros(len(weight), 3), x.to(dtype).double()
    return reference.causal_conv1d(past, x.T, weight[:, 0], bias, "silu")[0].T.to(dtype).double()


class Mamba2:
    heads, head_dim, dstate, eps = 16, 8, 32, 1e-5

    def __init__(self, groups=2, normed=True):
        self.groups, self.normed, self.width = groups, normed, self.heads * self.head_dim
        self.channels = self.width + 2 * groups * self.dstate
        self.weights = {
            "in_proj.weight": _random(self.width + self.channels + self.heads, HIDDEN, scale=0.2),
            "conv1d.weight": _random(self.channels, 1, 4, scale=0.5),
            "conv1d.bias": _random(self.channels, scale=0.2),
            "A": -3 - _random(self.heads).abs().round(),  # Its log. Slow, so that old tokens count.
            "D": _random(self.heads),
            "dt_bias": _random(self.heads),
            "out_proj.weight": _random(HIDDEN, self.width, scale=0.1),
        } | ({"norm.weight": _random(self.width)} if normed else {})

    def __call__(self, hidden, dtype=torch.float64):
        w = self.weights
        z, xBC, dt = (hidden @ w["in_proj.weight"].T).split(
            [self.width, self.channels, self.heads], -1
        )
        xBC = _convolved(xBC, w["conv1d.weight"], w["conv1d.bias"], dtype)
        B, C = xBC[:, self.width :].unflatten(1, (2, self.groups, -1)).unbind(1)
        y = reference.mamba_scan(
            torch.zeros(self.heads, self.head_dim, self.dstate),
            xBC[:, : self.width].unflatten(1, (self.heads, -1)), dt, -w["A"].exp(), B, C,
            D=w["D"], dt_bias=w["dt_bias"], dt_softplus=True,
        )[0].flatten(1)  # fmt: skip
        if self.normed:
            y = reference.gated_rms_norm(
                y, w["norm.weight"], z, self.width // self.groups, self.eps
            )
        else:
            y = y * silu(z)
        return y @ w["out_proj.weight"].T


class DeltaRule:
    key_heads, heads, key_dim, value_dim, eps = 8, 24, 16, 8, 1e-5

    def __init__(self, interleaved=False, beta_scale=1.0, gate="silu"):
        self.interleaved, self.beta_scale, self.gate = interleaved, beta_scale, gate
        self.keys, self.width = self.key_heads * self.key_dim, self.heads * self.value_dim
        self.weights = {
            "in_proj_qkvz.weight": _random(2 * self.keys + 2 * self.width, HIDDEN, scale=0.2),
            "in_proj_ba.weight": _random(2 * self.heads, HIDDEN, scale=0.2),
            "conv1d.weight": _random(2 * self.keys + self.width, 1, 4, scale=0.5),
            "A_log": -3 - _random(self.heads).abs().round(),
            "dt_bias": _random(self.heads),
            "norm.weight": _random(self.value_dim),
            "out_proj.weight": _random(HIDDEN, self.width, scale=0.1),
        }

    @property
    def config(self):
        return {
            "hidden_size": HIDDEN,
            "hidden_act": "silu",
            "rms_norm_eps": self.eps,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.heads,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.value_dim,
            "linear_conv_kernel_dim": 4,
            "linear_allow_neg_eigval": self.beta_scale == 2,
            "output_gate_type": self.gate,
        }

    def _project(self, hidden, name, *widths):
        pieces = self.key_heads if self.interleaved else 1
        by_piece = (hidden @ self.weights[name].T).unflatten(1, (pieces, -1))
        return [part.flatten(1) for part in by_piece.split([w // pieces for w in widths], -1)]

    def __call__(self, hidden, dtype=torch.float64):
        w, widths = self.weights, [self.keys, self.keys, self.width]
        *qkv, z = self._project(hidden, "in_proj_qkvz.weight", *widths, self.width)
        b, a = self._project(hidden, "in_proj_ba.weight", self.heads, self.heads)
        q, k, v = _convolved(torch.cat(qkv, 1), w["conv1d.weight"], None, dtype).split(widths, 1)
        q, k = (t.unflatten(1, (self.key_heads, -1)) for t in (q, k))
        y, _ = reference.delta_rule_scan(
            torch.zeros(self.heads, self.value_dim, self.key_dim),
            q=q, k=k, v=v.unflatten(1, (self.heads, -1)), a=a, b=b, A_log=w["A_log"],
            dt_bias=w["dt_bias"], beta_scale=self.beta_scale, use_qk_l2norm=True,
        )  # fmt: skip
        y = reference.gated_rms_norm(
            y, w["norm.weight"], z.view_as(y), None, self.eps, self.gate, norm_before_gate=True
        )
        return y.flatten(1) @ w["out_proj.weight"].T


class Kda:
    """Its weights have the names of Kimi's checkpoints. A low-rank projection has an `a` and a `b`
    factor; `low_rank` lists those, of the decay's `f` and the output gate's `g`."""

    heads, head_dim, eps, gate = 8, 16, 1e-5, "sigmoid"

    def __init__(self, family="kimi-linear"):
        self.family, self.width = family, self.heads * self.head_dim
        self.low_rank = {"kimi-k3": "f", "bailing": ""}.get(family, "fg")
        self.lower_bound = None if family == "kimi-linear" else -5.0
        self.weights = w = {
            "b_proj": _random(self.heads, HIDDEN, scale=0.2),
            "A_log": _random(self.heads, scale=0.2),
            "dt_bias": _random(self.width).round() - 5,  # Slow, so that old tokens count.
            "o_norm": _random(self.head_dim),
            "o_proj": _random(HIDDEN, self.width, scale=0.1),
        }
        for name in "qkv":
            w[f"{name}_conv1d"] = _random(self.width, 1, 4, scale=0.5)
        for name in "qkvfg":
            if name in self.low_rank:
                w[f"{name}_a_proj"] = _random(self.head_dim, HIDDEN, scale=0.2)
                w[f"{name}_b_proj"] = _random(self.width, self.head_dim, scale=self.head_dim**-0.5)
            else:
                w[f"{name}_proj"] = _random(self.width, HIDDEN, scale=0.2)

    def project(self, hidden, name):
        w = self.weights
        if name in self.low_rank:
            return hidden @ w[f"{name}_a_proj"].T @ w[f"{name}_b_proj"].T
        return hidden @ w[f"{name}_proj"].T

    def __call__(self, hidden, dtype=torch.float64):
        w, by_head = self.weights, (len(hidden), self.heads, self.head_dim)
        qkv = {
            name: _convolved(self.project(hidden, name), w[f"{name}_conv1d"], None, dtype)
            for name in "qkv"
        }
        qkv = {name: rows.reshape(by_head) for name, rows in qkv.items()}
        y, _ = reference.delta_rule_scan(
            torch.zeros(self.heads, self.head_dim, self.head_dim), **qkv,
            a=self.project(hidden, "f").view(by_head), b=self.project(hidden, "b"),
            A_log=w["A_log"], dt_bias=w["dt_bias"].view(by_head[1:]),
            lower_bound=self.lower_bound, use_qk_l2norm=True,
        )  # fmt: skip
        z = self.project(hidden, "g").view(by_head)
        y = reference.gated_rms_norm(
            y, w["o_norm"], z, None, self.eps, self.gate, norm_before_gate=True
        )
        return y.flatten(1) @ w["o_proj"].T


class KimiLinear(Kda):
    heads, head_dim = 32, 128


class Nemotron3Nano(Mamba2):
    heads, head_dim, dstate = 64, 64, 128


class Qwen35(DeltaRule):
    key_heads, heads, key_dim, value_dim = 16, 32, 128, 128


SHARDED = {"8 groups": lambda: Mamba2(8), "1 group": lambda: Mamba2(1), "delta rule": DeltaRule}
KDA = {name: functools.partial(Kda, name) for name in ("kimi-linear", "kimi-k3", "glm5", "bailing")}


def load(layer, weights):
    """Through the engine's own loaders, which shard and convert. A list has a weight's parts."""
    parameters = dict(layer.named_parameters())
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        loader = getattr(parameter, "weight_loader", lambda ours, given: ours.data.copy_(given))
        if isinstance(weights[name], list):
            for index, part in enumerate(weights[name]):
                loader(parameter, part.to(parameter.dtype), index)
        else:
            loader(parameter, weights[name].to(parameter.dtype))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def new_tokens(count):
    return _random(count, HIDDEN)


@dataclasses.dataclass(eq=False)
class Request:
    """`place` is where the engine keeps it: its blocks, or its row of the request table."""

    place: object
    history: torch.Tensor = dataclasses.field(default_factory=lambda: new_tokens(0))

    def __len__(self):
        return len(self.history)

    def check(self, model, tokens, outputs):
        expected = model(torch.cat([self.history, tokens]), outputs.dtype)[len(self) :]
        errors = (outputs.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        bound = TOLERANCE[outputs.dtype] + ON_TENSOR_CORES * outputs.is_cuda
        assert errors.max() < bound, f"after {len(self)} tokens: {errors}"

    def keep(self, tokens):
        self.history = torch.cat([self.history, tokens])


class Capturable(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: a read by the host, or a tensor made from a list."""

    BANNED = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "lift_fresh")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in self.BANNED, f"{op} cannot be captured"
        return op(*args, **(kwargs or {}))


def on_ranks(ranks, run):
    """Calls `run(rank, all_reduce)` in a process for each rank. All have the same seed."""
    context = multiprocessing.get_context("fork")
    barrier, parts = (
        context.Barrier(ranks, timeout=100),
        torch.zeros(ranks, 1 << 16).share_memory_(),
    )

    def main(rank):
        def all_reduce(tensor):
            parts[rank, : tensor.numel()] = tensor.flatten()
            barrier.wait()
            total = parts[:, : tensor.numel()].sum(0).view_as(tensor)
            barrier.wait()
            return total

        torch.set_num_threads(1)
        run(rank, all_reduce)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks


def record_gpu_plans(monkeypatch):
    """A list that receives what each of the plug-in's calls would do on an H100."""
    plans, run = [], Announcer.run

    def recording(announcer, work, call, *args, **options):
        plans.append(plait.explain(call, *args, target="sm_90", **options))
        return run(announcer, work, call, *args, **options)

    monkeypatch.setattr(Announcer, "run", recording)
    return plans
