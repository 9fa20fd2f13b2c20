"""Routes the recurrent and sparse attention layers of a loaded transformers model through plait."""

import dataclasses
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from plait.integrations.transformers import _delta_rule, _mamba, _releases
from plait.integrations.transformers._layer import Layer, forward_name, has_own_forward
from plait.integrations.transformers._layout import ORDINARY, STATE_FORMATS
from plait.integrations.transformers._sparse import SparseLayer
from plait.integrations.transformers._texts import TextsHook

__all__ = ["Report", "disable", "enable"]

#: By full name: a subclass, or a checkpoint's own class of the same name, may compute otherwise.
_LAYERS: dict[str, Callable[[torch.nn.Module, str, bool], Layer]] = {
    f"transformers.models.{family}.modeling_{family}.{name}": layer
    for family, name, layer in [
        ("mamba2", "Mamba2Mixer", _mamba.Mamba2),
        ("nemotron_h", "NemotronHMamba2Mixer", _mamba.Mamba2),
        ("granitemoehybrid", "GraniteMoeHybridMambaLayer", _mamba.Mamba2),
        ("bamba", "BambaMixer", _mamba.Mamba2),
        ("zamba2", "Zamba2MambaMixer", _mamba.Mamba2),
        ("falcon_h1", "FalconH1Mixer", _mamba.FalconH1),
        ("qwen3_next", "Qwen3NextGatedDeltaNet", _delta_rule.Qwen3Next),
        ("qwen3_5", "Qwen3_5GatedDeltaNet", _delta_rule.Qwen3_5),
        ("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", _delta_rule.Qwen3_5),
        ("qwen4", "Qwen4TextGatedDeltaNet", _delta_rule.Qwen3_5),
        ("qwen4_exp", "Qwen4ExpTextGatedDeltaNet", _delta_rule.Qwen3_5),
        ("qwen4_moe", "Qwen4MoeTextGatedDeltaNet", _delta_rule.Qwen3_5),
        ("lara_mini", "LaraMiniGatedDeltaNet", _delta_rule.Qwen3_5),
        ("olmo_hybrid", "OlmoHybridGatedDeltaNet", _delta_rule.OlmoHybrid),
        ("kimi_linear", "KimiLinearDeltaAttention", _delta_rule.KimiLinear),
        ("glm5_next", "Glm5NextTextLinearAttention", _delta_rule.Glm5Next),
        ("bailing_hybrid", "BailingHybridDeltaAttention", _delta_rule.Bailing),
    ]
}
_SPARSE_LAYERS = {
    f"transformers.models.{family}.modeling_{family}.{name}TextAttention"
    for family, name in [("qwen4", "Qwen4"), ("qwen4_exp", "Qwen4Exp"), ("qwen4_moe", "Qwen4Moe")]
}
_FAMILIES = (
    "Mamba-2, Nemotron-H, Granite 4 hybrid, Bamba, Zamba2, Falcon-H1, Qwen3-Next, Qwen3.5, Qwen4, "
    "Lara Mini, Olmo Hybrid, Kimi Linear, GLM5-Next and Bailing"
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `enable` did. Layers are named as by ``model.named_modules()``."""

    taken: tuple[str, ...]
    #: The reason, for each recurrent or sparse attention layer that transformers still runs.
    left: dict[str, str]
    #: What keeps the taken layers off plait's fastest path, if anything.
    notes: tuple[str, ...]
    #: Which of those layers, taken or left, are sparse attention. The others are recurrent.
    sparse: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = f"plait runs {len(self.taken)} of {len(self.taken) + len(self.left)}"
        kinds = "recurrent and sparse attention" if self.sparse else "recurrent"
        lines = [f"{count} {kinds} layers: {_listed(self.taken)}", *_reasons(self.left)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def enable(model: torch.nn.Module, *, state_format: str = "float32") -> Report:
    """Makes plait run the convolution, recurrence and gated norm of `model`'s recurrent layers.

    It runs Qwen4's sparse attention too. No other model changes, and neither do this one's weights.
    A layer that plait cannot serve is left as it is, with a warning.

    Args:
        model: A loaded transformers model.
        state_format: How its caches hold the recurrent states. With "float32" they are
            transformers' own. "byte_planes", "int16", "float16", "bfloat16" and "int8" are smaller
            and approximate, and only plait can continue them. `plait accuracy` measures them.

    Raises:
        TypeError: If `model` is not a PyTorch module.
        ValueError: If no layer can be taken. The model is then unchanged.
        RuntimeError: If plait was not tested with this release of transformers, and one layer's
            results differ from the stock layer's. The model is then unchanged.
    """
    _require_module(model)
    if state_format not in STATE_FORMATS:
        raise ValueError(f"state_format is {state_format!r}; expected {', '.join(STATE_FORMATS)}")
    taken: dict[str, Layer] = {}
    left: dict[str, str] = {}
    notes: list[str] = []
    hub_kernels = bool(getattr(model, "use_kernels", False))
    for name, module in _recurrent_layers(model).items():
        try:
            layer = _layer_for(module, state_format, hub_kernels)
            notes += layer.check()
            taken[name] = layer
        except (TypeError, ValueError) as refusal:
            left[name] = str(refusal)
        except (AttributeError, KeyError) as error:
            if _releases.is_tested():
                raise
            raise _releases.refusal(f"reading {name} raised {error!r}") from error
    if not taken:
        found = f"model is a {type(model).__name__} with no recurrent layer that plait can take"
        raise ValueError("\n".join([f"{found}; it knows those of {_FAMILIES}", *_reasons(left)]))
    owners = {name: _owner(model, name) for name in taken}
    if not _releases.is_tested():
        # The last of each class: some stock layers ask the cache about that one, not themselves.
        for name in {type(layer.module): name for name, layer in taken.items()}.values():
            _releases.require_agreement(name, taken[name], getattr(owners[name], "config", None))

    routed: dict[str, Layer | SparseLayer] = {**taken}
    sparse = {name: each for name, each in model.named_modules() if _kind(each) in _SPARSE_LAYERS}
    for name, module in sparse.items():
        try:
            attention = _sparse_layer_for(module, hub_kernels)
            notes += attention.check()
            routed[name] = attention
        except (TypeError, ValueError) as refusal:
            left[name] = str(refusal)

    in_order = tuple(name for name, _ in model.named_modules() if name in routed)
    report = Report(in_order, left, tuple(dict.fromkeys(notes)), tuple(sparse))
    if report.left or report.notes:
        warnings.warn(str(report), stacklevel=2)
    disable(model)
    for each in routed.values():
        setattr(each.module, forward_name(each.module), each.forward)
    for owner in set(owners.values()) - {None}:
        owner.register_forward_pre_hook(TextsHook(owner), with_kwargs=True)
    return report


def disable(model: torch.nn.Module) -> tuple[str, ...]:
    """Undoes `enable`, and returns the names of the layers that transformers has back."""
    _require_module(model)
    routed = {name: module for name, module in model.named_modules() if _is_routed(module)}
    for module in routed.values():
        if forward_name(module) == "forward":
            del module.forward
        else:
            setattr(module, forward_name(module), type(module).forward.__get__(module))
    for module in model.modules():
        for key, hook in [*module._forward_pre_hooks.items()]:
            if isinstance(hook, TextsHook):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    return tuple(routed)


def _require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a loaded transformers model")


def _recurrent_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Every selective recurrence in transformers has an A_log, and KDA's is in its forget gate."""
    return {
        name.removesuffix(".forget_gate"): model.get_submodule(name.removesuffix(".forget_gate"))
        for name, module in model.named_modules()
        if "A_log" in module._parameters
    }


def _owner(model: torch.nn.Module, name: str) -> Any:
    """The innermost transformers model that holds that layer, which makes the layers' masks."""
    while name:
        name = name.rpartition(".")[0]
        if hasattr(module := model.get_submodule(name), "base_model_prefix"):
            return module
    return None


def _is_routed(module: torch.nn.Module) -> bool:
    forward = vars(module).get(forward_name(module))
    return isinstance(getattr(forward, "__self__", None), Layer | SparseLayer)


def _kind(module: torch.nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _require_own_forward(module: torch.nn.Module) -> None:
    if not has_own_forward(module) and not _is_routed(module):
        raise ValueError("something else has replaced its forward")


def _sparse_layer_for(module: torch.nn.Module, hub_kernels: bool = False) -> SparseLayer:
    if not _releases.is_tested():  # A few tokens would not show how it selects.
        raise ValueError(f"plait knows it in transformers {' and '.join(_releases.TESTED)} only")
    _require_own_forward(module)
    return SparseLayer(module, hub_kernels)


def _layer_for(
    module: torch.nn.Module, state_format: str = ORDINARY, hub_kernels: bool = False
) -> Layer:
    if (kind := _kind(module)) not in _LAYERS:
        remote = kind.startswith("transformers_modules.")
        advice = "; load the model without trust_remote_code" if remote else ""
        raise ValueError(f"plait does not know {kind}{advice}")
    _require_own_forward(module)
    return _LAYERS[kind](module, state_format, hub_kernels)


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
