"""Reading a config's fields, each checked as it is read."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

MOST_LAYERS = 1024


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value % 1 == 0


class Fields:
    """A name with a dot is a field of a nested object. `prefix` is this one's place in the file."""

    def __init__(self, values: dict[str, Any], prefix: str, tp: int) -> None:
        self.values, self.prefix, self.tp = values, prefix, tp
        #: Sizes that follow from the others if they are null or "auto".
        self.derived = {"num_key_value_heads", "mamba_d_head"}

    def _find(self, name: str, absent: object = None) -> Any:
        outer, _, inner = name.rpartition(".")
        return (self.nested(outer) if outer else self).values.get(inner, absent)

    def nested(self, name: str) -> "Fields":
        if not isinstance(values := self.get(name, {}), dict):
            self.refuse(name, values, "a JSON object")
        return Fields(values, f"{self.prefix}{name}.", self.tp)

    def has(self, name: str) -> bool:
        return self._find(name) not in (None, "auto")

    def is_null(self, name: str) -> bool:
        return self._find(name, absent=False) is None

    def get(self, name: str, default: Any) -> Any:
        return self._find(name) if self.has(name) else default

    def spelling(self, *names: str) -> str:
        """Of a field that has several: the first that is set."""
        return next(filter(self.has, names), names[-1])

    def refuse(self, name: str, value: object, expected: str) -> NoReturn:
        shown = json.dumps(value)
        shown = shown if len(shown) < 80 else shown[:76] + " ..."
        if self._find(name, absent=()) not in [value]:  # Unlike !=, it finds NaN.
            shown = "not set" if value is None else f"not set, so it is {shown}"
        raise ValueError(f"{self.prefix}{name} is {shown}; expected {expected}")

    def size(self, name: str, default: int | None, most: int, least: int = 1, step: int = 1) -> int:
        value = self.get(name, default) if name in self.derived else self._find(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value % step:
            kind = "a whole number" if step == 1 else f"a multiple of {step}"
            self.refuse(name, value, f"{kind} from {max(least, step)} to {most}")
        return int(value)

    def negative(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not -math.inf < value < 0:
            self.refuse(name, value, "a negative number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self._find(name, default), bool):
            self.refuse(name, value, "true or false")
        return value

    def choice(self, name: str, default: str | None, meanings: Mapping[str, Any]) -> Any:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in meanings:
            self.refuse(name, value, "one of " + ", ".join(meanings))
        return meanings[value]

    def require_divisor(self, name: str, value: int, of_name: str, of_value: int) -> None:
        if of_value % value:
            self.refuse(name, value, f"a divisor of {of_name}, which is {of_value}")

    def shard(self, name: str, count: int, copied_when: bool = False) -> int:
        """One rank's share of that many heads. If they can be copied, each rank has one."""
        if count % self.tp and not copied_when:
            self.refuse(name, count, f"a multiple of --tp, which is {self.tp}")
        return max(count // self.tp, 1)

    def layers(self, default: int) -> range:
        return range(self.size("num_hidden_layers", default, MOST_LAYERS))

    def types_with_attention_at(
        self, name: str, layers: range, default: Iterable[int] = ()
    ) -> list[str]:
        """Each layer's type, from a list of the numbers of those that attend."""
        attending = self.get(name, [*default])
        if not isinstance(attending, list) or not all(map(_is_whole, attending)):
            self.refuse(name, attending, "a list of layer numbers")
        if set(layers) <= set(attending):
            self.refuse(name, attending, "at least one recurrent layer left")
        return ["attention" if i in attending else "mamba" for i in layers]

    def blocks(self, name: str, default: Any, meanings: Mapping[str, str]) -> tuple[str, ...]:
        """From a list or a pattern with an entry for each layer."""
        layers = self.get(name, default)
        if not isinstance(layers, list | str) or len(layers) > MOST_LAYERS:
            self.refuse(name, layers, f"an entry for each of up to {MOST_LAYERS} layers")
        if unknown := [x for x in layers if not isinstance(x, str) or x not in meanings]:
            self.refuse(name, layers, f"entries among {', '.join(meanings)}, not {unknown[0]!r}")
        blocks = tuple(" ".join(meanings[layer] for layer in layers).split())
        if "recurrent" not in blocks:
            self.refuse(name, layers, "at least one recurrent layer")
        return blocks
