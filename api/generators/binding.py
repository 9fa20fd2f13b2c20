"""The binding's function for each operation, which takes every argument by position."""

from collections.abc import Sequence

from api.declare import Constructor, Family, Function, Operation, constructors_of, operations_of


def _reads(op: Function) -> str:
    return f"{op.struct} args;\n" + "".join(
        f'in.read{"_writable" * a.written}("{a.name}", args.{a.path});\n' for a in op.arguments()
    )


def _operation(op: Operation) -> str:
    return f"PLAIT_EXPORT({op.name}) {{\n{_reads(op)}return call<{op.driver}>(args, in);\n}}\n"


def _constructor(made: Constructor) -> str:
    name = f"make_{made.name}"
    return f"PLAIT_EXPORT({name}) {{\n{_reads(made)}return new_handle({name}(args));\n}}\n"


def files(families: Sequence[Family]) -> dict[str, str]:
    operations = operations_of(families)
    includes = sorted(f'#include "ops/{op.folder}/{op.name}/operation.h"\n' for op in operations)
    parts = [
        '#include "module.h"\n',
        "".join(includes),
        "namespace plait::binding {\n",
        *map(_constructor, constructors_of(families)),
        *map(_operation, operations),
        "}  // namespace plait::binding\n",
    ]
    return {"python/binding/operations.cpp": "\n".join(parts)}
