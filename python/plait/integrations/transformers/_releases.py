"""Decides whether plait can serve the release of transformers that is installed."""

import importlib
from typing import Any

import torch

from plait.integrations.transformers._layer import Layer

#: Those whose layers and caches the forwards were tested against.
TESTED = ("5.26", "5.27")

#: Which side takes how many tokens next, on one cache. Stock never takes one token alone, since its
#: step forgets `time_step_limit`.
_TURNS = (
    [("plait", 5), ("plait", 1), ("stock", 3), ("plait", 1), ("plait", 6)],
    [("stock", 9), ("plait", 1), ("plait", 1), ("plait", 5)],
)
#: Of the worst token, in norm. Stock's kernels may round fp32 products to TF32.
_MOST_DIFFERENCE = {torch.float32: 0.005, torch.float16: 0.015, torch.bfloat16: 0.08}


def is_tested() -> bool:
    version = importlib.import_module("transformers").__version__
    return ".".join(version.split(".")[:2]) in TESTED


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"transformers is {importlib.import_module('transformers').__version__}; expected "
        f"{' or '.join(TESTED)}, or a release that computes the same, but {reason}. "
        f"pip install 'transformers=={TESTED[-1]}.*'"
    )


def require_agreement(name: str, layer: Layer, config: Any) -> None:
    """Compares prefills, steps and each side's use of the other's cache with the stock layer."""
    ordinary = type(layer)(layer.module, hub_kernels=layer.hub_kernels)
    try:
        with torch.no_grad(), torch.autocast(layer.module.conv1d.weight.device.type, enabled=False):
            difference = _difference(ordinary, config)
    except Exception as error:  # An unknown release can fail in any way.
        raise refusal(f"comparing {name} raised {error!r}") from error
    if not difference <= _MOST_DIFFERENCE[layer.dtype()]:
        raise refusal(f"plait's {name} differs from the stock one by {difference:.1%}")


def _difference(layer: Layer, config: Any) -> float:
    module = layer.module
    sides = {"plait": layer.forward, "stock": type(module).forward.__get__(module)}
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, 16, module.hidden_size, generator=generator, device="cpu")
    hidden = hidden.to(module.conv1d.weight.device, layer.dtype())
    expected, outputs = sides["stock"](hidden).float(), []
    for turns in _TURNS:
        cache = importlib.import_module("transformers").DynamicCache(config=config)
        pieces = zip(turns, hidden.split([tokens for _, tokens in turns], 1), strict=True)
        outputs.append(torch.cat([sides[side](x, cache) for (side, _), x in pieces], 1))
    # Token by token, so that a wrong step is not lost among the prefills.
    errors = (torch.stack(outputs) - expected).square().sum((1, 3)).sqrt()
    return float(errors.max() / expected.square().sum((0, 2)).mean().sqrt().clamp(min=1e-30))
