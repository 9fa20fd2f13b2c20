"""The forward that all recurrent layers share."""

import abc
import warnings
from typing import Any

import torch
from torch.nn.modules import module as all_modules

import plait
from plait.integrations.transformers import _cache, _layout
from plait.integrations.transformers._calls import Arguments, Caller
from plait.integrations.transformers._layout import ORDINARY, Memory, Options, Weights
from plait.integrations.transformers._texts import SLOTS, Packing, packed_offsets, slots_of


def forward_name(module: torch.nn.Module) -> str:
    """With a device map, accelerate's wrapper is the forward, and calls the module's own."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def has_own_forward(module: torch.nn.Module) -> bool:
    forward = module.__dict__.get(forward_name(module))
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def bypass_obstacle(module: Any, bypassed: tuple[str, ...], hub_kernels: bool) -> str | None:
    """What would be lost if plait did the work of those parts of `module`."""
    for name in bypassed:
        part = module._modules[name]
        if part._forward_hooks or part._forward_pre_hooks:
            return f"its {name} has a hook, which plait would not call"
        if not has_own_forward(part) and not hub_kernels:
            return f"something has replaced the forward of its {name}"
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return f"every module has a hook, which plait would not call for its {bypassed[0]}"
    return None


class Layer(abc.ABC):
    """Stands in for a module's forward. It looks at the module afresh on each call, so that may
    move, reload or change."""

    #: The names of the module's parts. plait does the work of the bypassed ones, the norm first.
    bypassed: tuple[str, ...] = ("norm", "conv1d")
    out_proj = "out_proj"

    def __init__(
        self, module: torch.nn.Module, state_format: str = ORDINARY, hub_kernels: bool = False
    ) -> None:
        """With `hub_kernels`, transformers itself has replaced the forwards of some parts."""
        self.module: Any = module
        self.state_format, self.hub_kernels = state_format, hub_kernels
        self.call = Caller()
        #: For each dtype of the projections. Compiled code could not work it out.
        self.slot_bytes: dict[torch.dtype, int] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that plait 0.1 saved has `module` alone."""
        Layer.__init__(self, state["module"])
        self.__dict__.update(state)

    @abc.abstractmethod
    def project(self, hidden_states: torch.Tensor) -> Arguments:
        """The inputs of plait's layer, each ``[batch, length, width]``."""

    @abc.abstractmethod
    def describe(self) -> tuple[Options, Weights]: ...

    def dtype(self) -> Any:
        """Of the projections, without autocast. Their own weights may be quantised."""
        return self.module.conv1d.weight.dtype

    def forward(
        self,
        hidden_states: torch.Tensor,
        cache: Any = None,
        attention_mask: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        module, cache = self.module, kwargs.pop("cache_params", cache)
        if reason := self.obstacle():
            self._give_way(reason)
            return type(module).forward(module, hidden_states, cache, attention_mask, **kwargs)
        if torch.is_grad_enabled():
            self._refuse_gradients(hidden_states)
        batch, length, _ = hidden_states.shape
        entry: _cache.Entry = None
        if cache is not None:
            entry = _cache.entry_of(cache, module.layer_idx, batch, self.state_format)
        offsets, slots = packed_offsets(kwargs, cache is not None), kwargs.get(SLOTS)
        inputs = self.project(hidden_states)

        real = None if attention_mask is None else attention_mask.expand(batch, length) != 0
        resumed = entry is not None and entry.has_previous_state[0]
        if resumed and length == 1 and not entry.record_past:
            if (slots := slots if real is None else slots_of(real)) is not None:
                inputs["state_batch_indices"] = slots
            y = self.run("step", _cache.memory_of(entry), inputs)
        else:
            real = slots[:, None] >= 0 if real is None and slots is not None else real
            y = self.prefill(inputs, entry, Packing(hidden_states, real, offsets))
        if entry is not None:
            _cache.advance(entry, length)
        return module._modules[self.out_proj](y)

    def run(self, method: str, memory: Memory | None, arguments: Arguments) -> Any:
        return self.call(method, *self.describe(), memory, self.state_format, arguments)

    def allocate(self, entry: _cache.Entry, projection: torch.Tensor) -> None:
        if entry.recurrent_states[0] is None:
            like = self._empty_memory(projection.dtype, len(projection))
            _cache.allocate(entry, like, self.state_format)

    def prefill(self, inputs: Arguments, entry: _cache.Entry, packing: Packing) -> Any:
        arguments = {name: packing.pack(rows) for name, rows in inputs.items()}
        if packing.offsets is not None:
            arguments["query_start_loc"] = packing.offsets
        if entry is None:
            return packing.unpack(self.run("prefill", None, arguments))
        batch, length = packing.shape
        self.allocate(entry, inputs["projection"])
        if not entry.has_previous_state[0]:
            arguments["has_initial_state"] = inputs["projection"].new_zeros(batch, dtype=torch.bool)
        if not entry.record_past:
            return packing.unpack(self.run("prefill", _cache.memory_of(entry), arguments))
        recording = _cache.Recording(entry, length, packing.real)
        y = self.run("prefill", recording.memory, arguments | recording.arguments())
        recording.store()
        return packing.unpack(y)

    def obstacle(self) -> str | None:
        """What transformers would run in this layer, and plait would skip."""
        parts = self.module._modules
        if not (norm := type(parts[self.bypassed[0]]).__name__).endswith(("NormGated", "Identity")):
            return f"its norm is a {norm}; expected the family's own"
        return bypass_obstacle(self.module, self.bypassed, self.hub_kernels)

    def check(self, target: str | None = None) -> tuple[str, ...]:
        """Raises what plait would say to this layer's calls, or returns their plans' notes."""
        if reason := self.obstacle():
            raise ValueError(reason)
        (options, weights), dtype = self.describe(), self.dtype()
        if (device := weights.conv_weight.device).type not in ("cpu", "cuda"):
            raise ValueError(f"its weights are on {device}; expected the CPU or a CUDA GPU")
        with torch.no_grad():
            layer = _layout.make_layer(options, _layout.as_layer_takes(options, weights), dtype)
            if self.state_format != ORDINARY:
                self.slot_bytes = {
                    each: _layout.slot_bytes(options, weights, each, self.state_format)
                    for each in (torch.float32, torch.bfloat16, torch.float16)
                }
            memory = self._empty_memory(dtype, 1)
            pool = _layout.pool_over(layer, options, weights, dtype, memory, self.state_format)
            step, prefill = (_layout.empty_inputs(options, weights, dtype, n) for n in (1, 2))
            plait.explain(layer.step, pool, target=target, **step)
            notes = plait.explain(layer.prefill, pool, target=target, **prefill).notes
        return tuple(f"in prefill, {note}" for note in notes)

    def _empty_memory(self, dtype: torch.dtype, rows: int) -> Memory:
        return _layout.empty_memory(*self.describe(), dtype, rows, self.slot_bytes.get(dtype, 0))

    def _give_way(self, reason: str) -> None:
        """For an obstacle that came after `enable`."""
        if self.state_format != ORDINARY:
            raise RuntimeError(
                f"plait cannot run layer {self.module.layer_idx}, as {reason}; nor can "
                f"transformers, with states in {self.state_format}"
            )
        if not torch.compiler.is_compiling():
            warnings.warn(f"plait leaves a layer to transformers while {reason}", stacklevel=2)

    def _refuse_gradients(self, hidden_states: torch.Tensor) -> None:
        if any(tensor.requires_grad for tensor in (hidden_states, *self.module.parameters())):
            raise RuntimeError(
                "gradients are on, and plait computes none; run the model under torch.no_grad(), "
                "or first call plait.integrations.transformers.disable(model)"
            )


def activation_of(module: Any) -> Any:
    return "silu" if module.activation == "swish" else module.activation
