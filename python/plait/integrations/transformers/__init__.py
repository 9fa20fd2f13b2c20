"""Routes the recurrent layers of a loaded transformers model through plait."""

import dataclasses
import importlib
import re
import warnings
from collections.abc import Callable

import torch

from plait.integrations.transformers._delta_rule import Qwen3_5, Qwen3Next
from plait.integrations.transformers._layer import Layer
from plait.integrations.transformers._mamba import FalconH1, Mamba2

__all__ = ["Report", "disable", "enable"]

#: The releases whose layers and caches these forwards were tested against.
_RELEASES = ("5.26", "5.27")

#: By full name: a subclass, or a checkpoint's own class of the same name, may compute otherwise.
_LAYERS: dict[str, Callable[[torch.nn.Module], Layer]] = {
    "mamba2.modeling_mamba2.Mamba2Mixer": Mamba2,
    "nemotron_h.modeling_nemotron_h.NemotronHMamba2Mixer": Mamba2,
    "granitemoehybrid.modeling_granitemoehybrid.GraniteMoeHybridMambaLayer": Mamba2,
    "bamba.modeling_bamba.BambaMixer": Mamba2,
    "zamba2.modeling_zamba2.Zamba2MambaMixer": Mamba2,
    "falcon_h1.modeling_falcon_h1.FalconH1Mixer": FalconH1,
    "qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet": Qwen3Next,
    "qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet": Qwen3_5,
    "qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet": Qwen3_5,
}
_FAMILIES = (
    "Mamba-2, Nemotron-H, Granite 4 hybrid, Bamba, Zamba2, Falcon-H1, Qwen3-Next and Qwen3.5"
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `enable` did. Layers are named as by ``model.named_modules()``."""

    taken: tuple[str, ...]
    #: The reason, for each recurrent layer that transformers still runs.
    left: dict[str, str]
    #: What keeps the taken layers off plait's fastest path, if anything.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        count = f"plait runs {len(self.taken)} of {len(self.taken) + len(self.left)}"
        lines = [f"{count} recurrent layers: {_listed(self.taken)}", *_reasons(self.left)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def enable(model: torch.nn.Module) -> Report:
    """Makes plait run the convolution, recurrence and gated norm of `model`'s recurrent layers.

    No other model changes, and neither do this one's weights or the shapes in its cache. A layer
    that plait cannot serve is left as it is, with a warning.

    Raises:
        TypeError: If `model` is not a PyTorch module.
        ValueError: If no layer can be taken. The model is then unchanged.
        RuntimeError: If plait does not know this release of transformers.
    """
    _require_module(model)
    _require_known_release()
    taken: dict[str, Layer] = {}
    left: dict[str, str] = {}
    notes: list[str] = []
    for name, module in model.named_modules():
        # Every selective recurrence in transformers keeps its decay under this name.
        if "A_log" not in module._parameters:
            continue
        try:
            layer = _layer_for(module)
            notes += layer.check()
            taken[name] = layer
        except (TypeError, ValueError) as refusal:
            left[name] = str(refusal)
    if not taken:
        found = f"model is a {type(model).__name__} with no recurrent layer that plait can take"
        raise ValueError("\n".join([f"{found}; it knows those of {_FAMILIES}", *_reasons(left)]))

    report = Report(tuple(taken), left, tuple(dict.fromkeys(notes)))
    if report.left or report.notes:
        warnings.warn(str(report), stacklevel=2)
    for layer in taken.values():
        setattr(layer.module, _forward_name(layer.module), layer.forward)
    return report


def disable(model: torch.nn.Module) -> tuple[str, ...]:
    """Undoes `enable`, and returns the names of the layers that transformers has back."""
    _require_module(model)
    routed = {name: module for name, module in model.named_modules() if _is_routed(module)}
    for module in routed.values():
        if _forward_name(module) == "forward":
            del module.forward
        else:
            setattr(module, _forward_name(module), type(module).forward.__get__(module))
    return tuple(routed)


def _require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a loaded transformers model")


def _require_known_release() -> None:
    version = importlib.import_module("transformers").__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        raise RuntimeError(
            f"transformers is {version}; expected {' or '.join(_RELEASES)}, since its layers and "
            f"caches change between releases: pip install 'transformers=={_RELEASES[-1]}.*'"
        )


def _forward_name(module: torch.nn.Module) -> str:
    """With a device map, accelerate's wrapper is the forward, and calls the layer's own."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _is_routed(module: torch.nn.Module) -> bool:
    forward = vars(module).get(_forward_name(module))
    return isinstance(getattr(forward, "__self__", None), Layer)


def _layer_for(module: torch.nn.Module) -> Layer:
    kind = f"{type(module).__module__}.{type(module).__qualname__}"
    make_layer = _LAYERS.get(kind.removeprefix("transformers.models."))
    if make_layer is None:
        remote = kind.startswith("transformers_modules.")
        advice = "; load the model without trust_remote_code" if remote else ""
        raise ValueError(f"plait does not know {kind}{advice}")
    forward = getattr(module, _forward_name(module))
    if getattr(forward, "__func__", None) is not type(module).forward and not _is_routed(module):
        raise ValueError("something else has replaced its forward")
    return make_layer(module)


def _listed(names: tuple[str, ...]) -> str:
    """Writes layers.0.mixer and layers.2.mixer as layers.{0,2}.mixer."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
        before, number, after = match.groups() if match else (name, "", "")
        numbers.setdefault((before, after), []).append(number)
    return ", ".join(
        before + ("{" + ",".join(found) + "}" if found[1:] else found[0]) + after
        for (before, after), found in numbers.items()
    )


def _reasons(left: dict[str, str]) -> list[str]:
    return [
        f"left {_listed(tuple(name for name in left if left[name] == reason))}: {reason}"
        for reason in dict.fromkeys(left.values())
    ]
