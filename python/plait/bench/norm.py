"""The workload of `gated_rms_norm`: its rows, its tensors and its contenders."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait.bench.floor import PIECE, floor_microseconds
from plait.bench.reference import gated_rms_norm, relative_error
from plait.bench.timing import layers_for
from plait.bench.workload import Call, models, peer_function, require_norm
from plait.models.shapes import DELTA_RULE, MAMBA2

OPERATION = "gated_rms_norm"
_CHECKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Row:
    model: str
    tokens: int

    @property
    def series(self) -> str:
        return self.model

    @property
    def point(self) -> str:
        return f"{self.tokens} tokens"

    @property
    def fields(self) -> dict[str, Any]:
        return {"model": self.model, "tokens": self.tokens}

    @property
    def width(self) -> int:
        if self.model in MAMBA2:
            return MAMBA2[self.model].heads * MAMBA2[self.model].head_dim
        return DELTA_RULE[self.model].value_heads * DELTA_RULE[self.model].value_dim

    @property
    def bytes_moved(self) -> int:
        return 3 * self.tokens * self.width * 2

    @property
    def layers(self) -> int:
        """A decode's activations come from L2 in a model too, so they need not outgrow it here."""
        return min(layers_for(self.bytes_moved), 256)

    def bytes_needed(self, on_gpu: bool) -> int:
        """The floor has copies of its own."""
        checked = min(self.tokens, _CHECKED_ROWS) * self.width
        return self.layers * (2 * self.bytes_moved + 3 * PIECE) + 5 * 8 * checked

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)


class Workload:
    """Mamba-2 gates first and normalises by group; the delta rule normalises each head first."""

    #: One rounding to bf16.
    tolerance = peer_tolerance = 2**-8

    def __init__(self, row: Row, device: torch.device) -> None:
        if row.model in MAMBA2:
            heads, head_dim, _, groups = MAMBA2[row.model]
            shape, size = (row.tokens, heads * head_dim), heads * head_dim // groups
        else:
            _, heads, _, head_dim = DELTA_RULE[row.model]
            shape, size = (row.tokens * heads, head_dim), head_dim
        self.device, self.bytes_moved, self.layers = device, row.bytes_moved, row.layers

        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.x, self.z, self.out = random(3, self.layers, *shape)
        self.weight = random(shape[1])
        self.options: dict[str, Any] = {
            "group_size": size,
            "eps": 1e-5,
            "norm_before_gate": row.model in DELTA_RULE,
        }

    def plait(self, **options: Any) -> Call:
        return lambda i: plait.gated_rms_norm(
            self.x[i], self.weight, self.z[i], out=self.out[i], **self.options, **options
        )

    def contenders(self) -> Iterator[tuple[str, Call]]:
        yield "plait", self.plait()
        if self.device.type == "cuda":
            yield "plait+pdl", self.plait(enable_pdl=True)

    def peers(self) -> dict[str, Callable[[], list[Call]]]:
        return {"mamba_ssm": self._mamba_ssm} if self.device.type == "cuda" else {}

    def floor(self) -> float:
        x, z, out = (tensor.flatten(1)[:, None] for tensor in (self.x, self.z, self.out))
        # Rounded up to whole pieces, which only one token of a narrow model falls far short of.
        x, z, out = (
            torch.nn.functional.pad(t, (0, -t.shape[-1] % (PIECE // 2))) for t in (x, z, out)
        )
        return floor_microseconds(x, out[:, :, None], z)

    def error(self, call: Call) -> float:
        self.out[0] = torch.nan
        rows = slice(None, None, len(self.x[0]) // _CHECKED_ROWS + 1)
        y = gated_rms_norm(self.x[0, rows], self.weight, self.z[0, rows], **self.options)
        return relative_error(call(0)[rows], y)

    def _mamba_ssm(self) -> list[Call]:
        norm = peer_function("mamba_ssm.ops.triton.layernorm_gated", "_layer_norm_fwd")
        options = self.options | {"is_rms_norm": True}
        return [
            lambda i: norm(self.x[i], self.weight, None, z=self.z[i], out=self.out[i], **options)[0]
        ]


def rows(options: argparse.Namespace, on_gpu: bool) -> list[Row]:
    names = models(options, MAMBA2 | DELTA_RULE) or [
        "nemotron-3-nano",
        "granite-4-small",
        "qwen3.5-35b",
    ]
    for name in names:
        require_norm(name)
    tokens = options.tokens or ([16, 8192] if on_gpu else [16, 512])
    return [Row(*row) for row in itertools.product(names, tokens)]
