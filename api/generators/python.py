"""The typed Python functions, with their docstrings."""

import re
import textwrap
from collections.abc import Sequence

from api.declare import REQUIRED, Argument, Family, Nested, Operation
from api.generators.prose import COLUMNS, wrapped

_RAISES = """
    Raises:
        TypeError, ValueError: For a bad argument, before any buffer is touched.
        RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
"""
_IMPORTS = {
    "collections.abc": ["Sequence"],
    "plait._dispatch": ["library_for"],
    "plait._native": ["Tensor", "Written"],
    "plait._outputs": ["empty_like", "empty_rows", "new_workspace"],
}


def _parameter(op: Operation, a: Argument) -> str:
    default = None if a.name == "out" else op.python_defaults.get(a.name, a.default)
    kind = a.kind.python.replace("Tensor", "Written") if a.written else a.kind.python
    kind += " | None" * (a.optional or default is None)
    return f"{a.name}: {kind}" + ("" if default is REQUIRED else f" = {default!r}")


def _docstring(op: Operation, arguments: Sequence[Argument]) -> str:
    notes = [m.doc for m in op.members if isinstance(m, Nested) and m.doc]
    text = "\n\n".join([op.doc.rstrip(), *(f"    {note}" for note in notes)])
    lines = [*wrapped(text, '    """', "    "), "", "    Args:"]
    for a in arguments:
        doc = a.doc.replace("Python allocates it if it is", "Allocated if")
        lines += wrapped(
            doc.replace("Python allocates one if it is", "Allocated if"),
            f"        {a.name}: ",
            " " * 12,
        )
    if op.allocate:
        lines += ["", "    Returns:", "        `out`."]
    return "\n".join(lines) + f'\n{_RAISES}    """\n'


def _call(start: str, values: Sequence[str], indent: str = "    ") -> str:
    """Packed, where a formatter would give each of thirty values a line."""
    inner = indent + "    "
    lines = textwrap.wrap(
        ", ".join(values) + ",", COLUMNS, initial_indent=inner, subsequent_indent=inner
    )
    if len(lines) == 1:
        return f"{indent}{start}({', '.join(values)})\n"
    return f"{indent}{start}(\n" + "\n".join(lines) + f"\n{indent})  # fmt: skip\n"


def _body(op: Operation) -> str:
    arguments = op.arguments()
    names = [a.name for a in arguments]
    # Its type tells the framework, and its device where a workspace goes.
    first = "out" if op.allocate else next(a.name for a in arguments if a.required)
    operands = [a.name for a in arguments if a.differentiable and op.computes]
    text = f"    if out is None:\n        out = {op.allocate}\n" if op.allocate else ""
    text += _call("library = library_for", [first, *operands])
    if "workspace" in names:
        text += _call(f"lacking = library.{op.name}", names)
        text += "    if lacking:\n        workspace = new_workspace(out, lacking)\n"
    text += _call(f"library.{op.name}", names, "    " * (2 if "workspace" in names else 1))
    return text + "    return out\n" * bool(op.allocate)


def _function(op: Operation) -> str:
    by_name = {a.name: a for a in op.arguments()}
    positional = [by_name.pop(name) for name in op.positional.split()]
    keywords = [by_name[a.name] for a in op.declared() if a.name in by_name]
    parameters = [*(_parameter(op, a) for a in positional), "*"]
    parameters += (_parameter(op, a) for a in keywords)
    return (
        f"def {op.name}({', '.join(parameters)},) -> {'Tensor' if op.allocate else 'None'}:\n"
        f"{_docstring(op, positional + keywords)}{_body(op)}"
    )


def _module(family: Family) -> str:
    body = "\n\n".join(map(_function, family.operations))
    imports = ""
    for module, names in _IMPORTS.items():
        if used := [name for name in names if re.search(rf"\b{name}\b", body)]:
            imports += f"from {module} import {', '.join(used)}\n" + "\n" * ("_" not in module)
    return f'"""{family.doc.partition(". ")[0]}."""\n\n{imports}\n\n{body}'


def files(families: Sequence[Family]) -> dict[str, str]:
    return {f"python/plait/_{f.name}.py": _module(f) for f in families if f.operations}
