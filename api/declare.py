"""The terms in which operations are declared."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Kind:
    """A type, as each language spells it."""

    cpp: str
    c: str
    python: str
    schema: str
    #: In C, if the argument may be absent.
    c_optional: str = ""


_TENSOR = "const plait_tensor*"
TENSOR = Kind("Tensor", _TENSOR, "Tensor", "Tensor", _TENSOR)
#: A tensor of integers or flags, which never needs a gradient.
INDICES = dataclasses.replace(TENSOR)
TENSORS = Kind("std::span<const Tensor>", "plait_tensors", "Sequence[Tensor]", "Tensor[]")
SCALE = Kind("Scale", "plait_scale", "float | Tensor", "Tensor?")
FLAG = Kind("bool", "plait_flag", "bool", "bool", "const plait_flag*")
INTEGER = Kind("std::int64_t", "int64_t", "int", "SymInt", "const int64_t*")
NUMBER = Kind("double", "double", "float", "float", "const double*")
TEXT = Kind("std::string_view", "const char*", "str", "str", "const char*")
INTERVAL = Kind(
    "std::pair<double, double>", "", "tuple[float, float]", "float[]", "const plait_interval*"
)
LAYER = Kind("Layer", "const plait_layer*", "Layer", "SymInt")
LAYERS = Kind("std::span<const Layer>", "plait_layers", "Sequence[Layer]", "")
POOL = Kind("Pool", "const plait_pool*", "Pool", "SymInt", "const plait_pool*")

#: The default of an argument that has none. An argument whose default is None may be absent.
REQUIRED: Any = type("Required", (), {})()


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    kind: Kind
    doc: str
    default: Any = REQUIRED
    written: bool = False
    #: The version of the interface that added it. Later ones come last wherever order matters.
    since: int = 1
    #: It may be absent, though that is not its default.
    nullable: bool = False
    #: Where it lies in the C++ struct, once `Operation.arguments` has flattened that.
    path: str = ""

    @property
    def optional(self) -> bool:
        return self.nullable or self.default is None

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    @property
    def differentiable(self) -> bool:
        """Whether results are computed from it. Of what is written, only states are also read."""
        is_read = not self.written or self.name.endswith("state")
        return is_read and "Tensor" in self.kind.python and self.kind is not INDICES


@dataclasses.dataclass(frozen=True)
class Group:
    """Arguments that operations share. C++ nests them as a struct."""

    struct: str
    doc: str
    members: Sequence[Argument]


@dataclasses.dataclass(frozen=True)
class Nested:
    field: str
    group: Group
    doc: str = ""
    #: Fields of an Argument to replace outside C++, where the group's members stand on their own.
    changes: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def required(self) -> bool:
        return any(member.required for member in self.group.members)


class Function:
    """What operations and constructors have in common."""

    name: str
    doc: str
    members: Sequence[Argument | Nested]
    positional: str
    operator_order = ""

    @property
    def title(self) -> str:
        return "".join(map(str.capitalize, self.name.split("_")))

    @property
    def struct(self) -> str:
        return f"{self.title}Args"

    def declared(self) -> list[Argument]:
        """Flattened, in the order of the C++ struct."""
        return [a for member in self.members for a in _flattened(member)]

    def arguments(self) -> list[Argument]:
        """Flattened, in the one order of the binding, the operator and the C struct."""
        rank = {name: i for i, name in enumerate(self.operator_order.split())}
        members = sorted(self.members, key=lambda m: rank.get(field_of(m), len(rank)))
        return sorted((a for m in members for a in _flattened(m)), key=lambda a: a.since)


@dataclasses.dataclass(frozen=True)
class Constructor(Function):
    """`make_NAME` in C and C++, and a class in Python."""

    name: str
    result: Kind
    doc: str
    members: Sequence[Argument | Nested]
    positional: str


@dataclasses.dataclass(frozen=True)
class Operation(Function):
    """If its first member is a layer or a pool, it is a method of that in Python."""

    name: str
    #: The C++ struct that drives it (src/runtime/operation.h), and that one's folder in src/ops.
    driver: str
    folder: str
    doc: str
    #: In the order of the C++ struct, which new ones may only extend.
    members: Sequence[Argument | Nested]
    #: Those that Python also takes by position.
    positional: str
    #: Python's expression for an `out` that was not passed.
    allocate: str = ""
    #: Python's defaults, where they differ.
    python_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Members in the order of the released PyTorch operator, if that is not the struct's.
    operator_order: str = ""
    #: False if it is only upkeep, which autograd need not see.
    computes: bool = True

    @property
    def owner(self) -> Kind | None:
        first = self.declared()[0].kind
        return first if first in (LAYER, POOL) else None


@dataclasses.dataclass(frozen=True)
class Family:
    """One C++ header and one Python module."""

    name: str
    doc: str
    groups: Sequence[Group] = ()
    operations: Sequence[Operation] = ()
    #: Further headers of include/plait that its own brings.
    includes: Sequence[str] = ()
    constructors: Sequence[Constructor] = ()


def field_of(member: Argument | Nested) -> str:
    return member.name if isinstance(member, Argument) else member.field


def _flattened(member: Argument | Nested) -> Iterator[Argument]:
    if isinstance(member, Argument):
        yield dataclasses.replace(member, path=member.name)
        return
    assert member.changes.keys() <= {each.name for each in member.group.members}
    for each in member.group.members:
        changes = member.changes.get(each.name, {})
        yield dataclasses.replace(each, path=f"{member.field}.{each.name}", **changes)


def operations_of(families: Sequence[Family]) -> list[Operation]:
    return [operation for family in families for operation in family.operations]


def constructors_of(families: Sequence[Family]) -> list[Constructor]:
    return [constructor for family in families for constructor in family.constructors]


def tensor(name: str, doc: str, default: Any = REQUIRED, since: int = 1) -> Argument:
    return Argument(name, TENSOR, doc, default, since=since)


def indices(name: str, doc: str, default: Any = REQUIRED, since: int = 1) -> Argument:
    return Argument(name, INDICES, doc, default, since=since)


def written(name: str, doc: str, default: Any = REQUIRED, since: int = 1) -> Argument:
    return Argument(name, TENSOR, doc, default, written=True, since=since)
