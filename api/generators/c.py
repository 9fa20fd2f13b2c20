"""The C header, with a flat struct for each operation, and its translation into the C++ API."""

import json
from collections.abc import Sequence

from api.declare import (
    SCALE,
    Argument,
    Constructor,
    Family,
    Function,
    Operation,
    constructors_of,
    operations_of,
)
from api.generators.prose import comment

_STATIC = "readability-static-accessed-through-instance"


def _field(a: Argument) -> str:
    kind = a.kind.c_optional if a.optional else a.kind.c
    doc = a.doc.partition(" Python allocates")[0]
    notes = ["Required."] * a.required + ["Written."] * a.written
    if not a.required and a.default not in (None, ()):
        notes.append(f"Default: {_literal(a)}.")
    return f"{comment(' '.join([doc, *notes]).strip(), '  ')}  {kind} {a.name};\n"


def _literal(a: Argument) -> str:
    return json.dumps(int(a.default) if isinstance(a.default, bool) else a.default)


def _struct(op: Function) -> str:
    name, args = f"plait_{op.name}", f"plait_{op.name}_args"
    return (
        f"typedef struct {args} {{\n  uint64_t struct_size;\n"
        f"{''.join(map(_field, op.arguments()))}}} {args};\n\n"
        f"plait_status {name}_init({args}* args, size_t struct_size);\n"
    )


def _constructor(made: Constructor) -> str:
    result = made.result.cpp.lower()
    return (
        f"{_struct(made)}{comment(made.doc)}plait_status plait_make_{made.name}("
        f"const plait_{made.name}_args* args, plait_{result}** made);\n"
    )


def _operation(op: Operation) -> str:
    name, args = f"plait_{op.name}", f"plait_{op.name}_args"
    return (
        f"{_struct(op)}{comment(op.doc)}plait_status {name}(const {args}* args, void* stream);\n"
        f"plait_status {name}_explain(const {args}* args, const char* target, plait_plan* plan);\n"
        f"plait_status {name}_precompile(const {args}* args, const char* target, "
        "int64_t* kernels);\n"
    )


def _definitions(op: Function) -> str:
    args, arguments = f"plait_{op.name}_args", op.arguments()
    defaults = "".join(
        f"args.{a.name}{'.number' * (a.kind is SCALE)} = {_literal(a)};\n"
        for a in arguments
        if not a.required and a.default not in (None, ())
    )
    reads = "".join(f'in.read("{a.name}", from.{a.name}, to.{a.path});\n' for a in arguments)
    entry = f"PLAIT_C_OPERATION({op.name}, {op.struct})"
    if isinstance(op, Constructor):
        entry = f"PLAIT_C_CONSTRUCTOR({op.name}, {op.struct}, plait_{op.result.cpp.lower()})"
    return (
        f"static void set_defaults({args}& args) {{\n{defaults}}}\n\n"
        f"static void read(Reader& in, const {args}& from, {op.struct}& to) {{\n{reads}}}\n\n"
        f"{entry}\n"
    )


def files(families: Sequence[Family]) -> dict[str, str]:
    operations, constructors = operations_of(families), constructors_of(families)
    header = "\n".join(
        [
            "//\n// Include plait/c_api.h, which gives the rules that all of these follow.",
            "#pragma once\n",
            "// NOLINTBEGIN(modernize-use-using): this is C.\n",
            *map(_constructor, constructors),
            *map(_operation, operations),
            "// NOLINTEND(modernize-use-using)\n",
        ]
    )
    source = "\n".join(
        [
            '#include "c_api/entry.h"\n\nnamespace plait::c_api {\n',
            f"// NOLINTBEGIN({_STATIC}): some of a Reader's\n// overloads are static.\n",
            *map(_definitions, [*constructors, *operations]),
            f"// NOLINTEND({_STATIC})\n",
            "}  // namespace plait::c_api\n",
        ]
    )
    return {"include/plait/c_operations.h": header, "src/c_api/operations.cpp": source}
