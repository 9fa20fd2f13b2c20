"""The typed Python functions and classes, with their docstrings."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from api.declare import (
    LAYER,
    REQUIRED,
    Argument,
    Constructor,
    Family,
    Function,
    Kind,
    Nested,
    Operation,
)
from api.generators.prose import COLUMNS, wrapped

_INDENT = "    "
#: CPython gathers more arguments than this in a list, which is slower than to join two tuples.
_MOST_DIRECT = 30
_RAISES = [
    "Raises:",
    "    TypeError, ValueError: For a bad argument, before any buffer is touched.",
    "    RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.",
]
_IMPORTS = {
    "collections.abc": ["Sequence"],
    "plait._dispatch": ["library_for"],
    "plait._handles": ["LayerHandle", "PoolHandle"],
    "plait._native": ["Tensor", "Written"],
    "plait._outputs": ["empty_like", "empty_rows", "empty_runs", "empty_values", "new_workspace"],
}


def _parameter(a: Argument, defaults: Mapping[str, Any]) -> str:
    default = None if a.name == "out" else defaults.get(a.name, a.default)
    kind = a.kind.python.replace("Tensor", "Written") if a.written else a.kind.python
    kind += " | None" * (a.optional or default is None)
    return f"{a.name}: {kind}" + ("" if default is REQUIRED else f" = {default!r}")


def _ordered(function: Function, arguments: Sequence[Argument]) -> list[Argument]:
    first = function.positional.split()
    return sorted(arguments, key=lambda a: first.index(a.name) if a.name in first else len(first))


def _parameters(function: Function, arguments: Sequence[Argument], **defaults: Any) -> str:
    parameters = [_parameter(a, defaults) for a in arguments]
    parameters.insert(len(function.positional.split()), "*")
    return ", ".join(parameters) + ","


def _docstring(function: Function, arguments: Sequence[Argument], indent: str, *end: str) -> str:
    notes = [m.doc for m in function.members if isinstance(m, Nested) and m.doc]
    text = "\n\n".join([function.doc.rstrip(), *(f"    {note}" for note in notes)])
    lines = [*wrapped(text, f'{indent}"""', indent), "", f"{indent}Args:"]
    for a in arguments:
        doc = re.sub(r"Python allocates \w+ if it is", "Allocated if", a.doc)
        lines += wrapped(doc, f"{indent}    {a.name}: ", indent + 2 * _INDENT)
    return "\n".join([*lines, *((indent + line).rstrip() for line in (*end, '"""'))]) + "\n"


def _call(start: str, values: Sequence[str], indent: str) -> str:
    """Packed, where a formatter would give each of thirty values a line."""
    if len(values) > _MOST_DIRECT:
        first, rest = values[:_MOST_DIRECT], values[_MOST_DIRECT:]
        rest = rest if rest[1:] else [f"{rest[0]},"]  # A tuple of one.
        tuples = _call("first = ", first, indent) + _call("rest = ", rest, indent)
        return f"{tuples}{indent}{start}(*first + rest)\n"
    inner = indent + _INDENT
    lines = textwrap.wrap(
        ", ".join(values) + ",", COLUMNS, initial_indent=inner, subsequent_indent=inner
    )
    if len(lines) == 1:
        return f"{indent}{start}({', '.join(values)})\n"
    return f"{indent}{start}(\n" + "\n".join(lines) + f"\n{indent})  # fmt: skip\n"


def _body(op: Operation, indent: str) -> str:
    arguments, inner = op.arguments(), indent + _INDENT
    names = [a.name for a in arguments]
    if op.owner:
        names[0] = "self"
    required = [a.name for a in arguments if a.required and a.kind.python == "Tensor"]
    operands = [a.name for a in arguments if a.differentiable and op.computes]
    operands += ["self"] * (op.owner is LAYER)  # For its weights.
    text = f"{indent}if out is None:\n{inner}out = {op.allocate}\n" if op.allocate else ""
    text += _call(
        "library = library_for", ["out" if op.allocate else required[0], *operands], indent
    )
    if "workspace" in names:
        text += _call(f"lacking = library.{op.name}", names, indent)
        text += f"{indent}if lacking:\n{inner}workspace = new_workspace(out, lacking)\n"
    text += _call(f"library.{op.name}", names, inner if "workspace" in names else indent)
    return text + f"{indent}return out\n" * bool(op.allocate)


def _function(op: Operation) -> str:
    is_method = op.owner is not None
    indent, name = _INDENT * is_method, op.name.partition("_")[2] if is_method else op.name
    arguments = _ordered(op, op.declared()[is_method:])
    parameters = "self, " * is_method + _parameters(op, arguments, **op.python_defaults)
    end = ["", "Returns:", "    `out`."] * bool(op.allocate) + ["", *_RAISES]
    return (
        f"{indent}def {name}({parameters}) -> {'Tensor' if op.allocate else 'None'}:\n"
        f"{_docstring(op, arguments, indent + _INDENT, *end)}{_body(op, indent + _INDENT)}"
    )


def _initialiser(made: Constructor) -> str:
    """A class's docstring too. `_open` takes the arguments in the binding's order."""
    arguments = _ordered(made, made.declared())
    values = [f'"make_{made.name}"', *(f"{a.name}={a.name}" for a in made.arguments())]
    return (
        f"{_docstring(made, arguments, _INDENT)}\n"
        f"    def __init__(self, {_parameters(made, arguments)}) -> None:\n"
        f"{_call('self._open', values, 2 * _INDENT)}"
    )


def _classes(kind: Kind, family: Family) -> list[str]:
    """One with the methods, and a subclass for each constructor that has another name."""
    base = kind.python
    made = {each.title: each for each in family.constructors if each.result is kind}
    doc = f'    """The base of {", ".join(made)}."""\n'
    head = _initialiser(made.pop(base)) if base in made else doc
    methods = [_function(op) for op in family.operations if op.owner is kind]
    return [
        "\n".join([f"class {base}({base}Handle):\n{head}", *methods]),
        *(f"class {name}({base}):\n{_initialiser(each)}" for name, each in made.items()),
    ]


def _module(family: Family) -> str:
    kinds = dict.fromkeys(made.result for made in family.constructors)
    parts = [_function(op) for op in family.operations if op.owner is None]
    body = "\n\n".join([*parts, *(text for kind in kinds for text in _classes(kind, family))])
    imports = "from __future__ import annotations\n\n" * bool(kinds)
    for module, names in _IMPORTS.items():
        if used := [name for name in names if re.search(rf"\b{name}\b", body)]:
            imports += f"from {module} import {', '.join(used)}\n" + "\n" * ("_" not in module)
    return f'"""{family.doc.partition(". ")[0]}."""\n\n{imports}\n\n{body}'


def files(families: Sequence[Family]) -> dict[str, str]:
    return {f"python/plait/_{f.name}.py": _module(f) for f in families if f.operations}
