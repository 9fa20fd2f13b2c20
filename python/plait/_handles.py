"""What Python adds to layers and pools: it keeps their memory alive, and allocates a pool's."""

import operator
import sys
import weakref
from numbers import Integral
from typing import Any

from plait._native import Tensor, library
from plait._outputs import new_rows, new_zeros

_LISTS = ("states", "conv_states", "logs", "state_scales")
_requires_grad = operator.attrgetter("requires_grad")


def _pinned(value: Any) -> Any:
    """A parameter's storage can be swapped, which would free what the library points to."""
    return value.detach() if hasattr(value, "detach") else value


class _Handle:
    _handle: int

    def _open(self, constructor: str, **arguments: Any) -> None:
        self._handle = getattr(library, constructor)(*arguments.values())
        self._kept = {name: _pinned(value) for name, value in arguments.items()}
        weakref.finalize(self, library.release_handle, self._handle)

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied or saved")


class LayerHandle(_Handle):
    def _open(self, constructor: str, **arguments: Any) -> None:
        super()._open(constructor, **arguments)
        self._width: int = library.output_width(self)
        self._weights = [value for value in arguments.values() if hasattr(value, "requires_grad")]

    @property
    def requires_grad(self) -> bool:
        """Whether any weight does. A backward pass through the layer's output then raises."""
        return any(map(_requires_grad, self._weights))

    def _empty_output(self, projection: Tensor) -> Tensor:
        return new_rows("projection", projection, self._width)

    def kernels(self, pool: "PoolHandle | None", target: str | None = None) -> list[str]:
        """The names of every kernel that this layer can need with `pool`, the pool's own included.

        `target` is an architecture such as "sm_90", for which no GPU is needed. By default it is
        the layer's device.
        """
        return list(library.layer_kernels(self, pool, target, False))

    def precompile(self, pool: "PoolHandle | None", target: str | None = None) -> list[str]:
        """Fills the disk cache with `kernels`, and returns their names."""
        return list(library.layer_kernels(self, pool, target, True))


class PoolHandle(_Handle):
    #: A tensor for each layer, or none if the format lacks them. A settled slot's are ordinary.
    states: tuple[Tensor, ...]
    conv_states: tuple[Tensor, ...]
    logs: tuple[Tensor, ...]
    state_scales: tuple[Tensor, ...]

    def _open(self, constructor: str, **arguments: Any) -> None:
        if _is_count(arguments["slots"]):
            arguments |= _allocated(constructor, arguments)
        super()._open(constructor, **arguments)
        self._kept["layers"] = tuple(arguments["layers"])
        for name in _LISTS:
            setattr(self, name, tuple(map(_pinned, arguments[name])))
            self._kept[name] = getattr(self, name)
        if torch := sys.modules.get("torch"):
            beside = self.states[0]
            # Each traced call writes this, which keeps a graph's calls on the pool in order.
            with torch.inference_mode(False):
                self._order = torch.zeros(1, device=getattr(beside, "device", None))
            # As mark_static_address does, without its slow import. Another pool reuses the graph.
            self._order._dynamo_static_input_type = "unguarded"

    @property
    def slot_bytes(self) -> int:
        """What one slot needs, over all the layers."""
        return int(library.slot_bytes(self))


def _is_count(slots: Any) -> bool:
    """Anything else is left to the library, which refuses it by name."""
    return (
        isinstance(slots, Integral) and not isinstance(slots, bool) and 0 <= int(slots) <= 1 << 24
    )


def _allocated(constructor: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The memory of `slots`, from the weights' own framework, which then accounts for it."""
    empty = _Handle()
    empty._open(constructor, **arguments | {"slots": 0})
    layers = arguments["layers"]
    memory: dict[str, Any] = {"slots": None}
    weight, slots = layers[0]._kept["conv_weight"], int(arguments["slots"])
    for name in _LISTS:
        if found := library.pool_tensor(empty, name):
            dtype, shape = found
            transposed = name == "conv_states"  # The convolutions are fastest along channels.
            whole = new_zeros(
                weight, dtype, (len(layers), slots, *shape[:: -1 if transposed else 1])
            )
            memory[name] = tuple(whole.swapaxes(2, 3) if transposed else whole)
    return memory
