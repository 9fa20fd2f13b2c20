"""The C++ headers: a struct of arguments and three functions for each operation."""

import json
from collections.abc import Sequence

from api.declare import Argument, Constructor, Family, Nested, Operation
from api.generators.prose import comment

_STANDARD = {
    "std::int64_t": "cstdint",
    "std::optional": "optional",
    "std::span": "span",
    "std::string>": "string",
    "std::string_view": "string_view",
    "std::pair": "utility",
    "std::vector": "vector",
}


def _field(member: Argument | Nested) -> str:
    if isinstance(member, Nested):
        declaration = f"{member.group.struct} {member.field}{'' if member.required else '{}'};"
    elif member.optional:
        value = "{}" if member.default is None else f" = {json.dumps(member.default)}"
        declaration = f"std::optional<{member.kind.cpp}> {member.name}{value};"
    elif member.required:
        declaration = f"{member.kind.cpp} {member.name};"
    else:
        value = "{}" if member.default == () else f" = {json.dumps(member.default)}"
        declaration = f"{member.kind.cpp} {member.name}{value};"
    return f"{comment(member.doc, '  ')}  {declaration}\n"


def _struct(name: str, members: Sequence[Argument | Nested]) -> str:
    return f"struct {name} {{\n{''.join(map(_field, members))}}};\n"


def _operation(op: Operation) -> str:
    args, target = f"const {op.struct}& args", "const std::optional<Target>& target = {}"
    return (
        f"{_struct(op.struct, op.members)}\n{comment(op.doc)}"
        f"void {op.name}({args}, Stream stream = nullptr);\n"
        f"Plan explain({args}, {target});\n"
        f"std::vector<std::string> precompile({args}, {target});\n"
    )


def _constructor(made: Constructor) -> str:
    return (
        f"{_struct(made.struct, made.members)}\n{comment(made.doc)}"
        f"{made.result.cpp} make_{made.name}(const {made.struct}& args);\n"
    )


def _header(family: Family, families: Sequence[Family]) -> str:
    parts = [comment(group.doc) + _struct(group.struct, group.members) for group in family.groups]
    parts += map(_constructor, family.constructors)
    body = "\n".join([*parts, *map(_operation, family.operations)])
    used = [m.group for op in family.operations for m in op.members if isinstance(m, Nested)]
    own = {other.name for other in families if any(group in used for group in other.groups)}
    own = own - {family.name} | {"tensor", *family.includes, *["plan"] * bool(family.operations)}
    standard = sorted(header for name, header in _STANDARD.items() if name in body)
    return "\n".join(
        [
            f"//\n// {family.doc}\n#pragma once\n",
            "".join(f"#include <{header}>\n" for header in standard),
            "".join(f'#include "plait/{header}.h"\n' for header in sorted(own)),
            f"namespace plait {{\n\n{body}\n}}  // namespace plait\n",
        ]
    )


def files(families: Sequence[Family]) -> dict[str, str]:
    return {f"include/plait/{family.name}.h": _header(family, families) for family in families}
