"""The binding's function for each operation, which takes every argument by position."""

from collections.abc import Sequence

from api.declare import Family, Operation, operations_of


def _function(op: Operation) -> str:
    reads = "".join(
        f'in.read{"_writable" * a.written}("{a.name}", args.{a.path});\n' for a in op.arguments()
    )
    return (
        f"PLAIT_EXPORT({op.name}) {{\n{op.struct} args;\n{reads}"
        f"return call<{op.driver}>(args, in);\n}}\n"
    )


def files(families: Sequence[Family]) -> dict[str, str]:
    operations = operations_of(families)
    includes = sorted(f'#include "ops/{op.folder}/{op.name}/operation.h"\n' for op in operations)
    parts = [
        '#include "module.h"\n',
        "".join(includes),
        "namespace plait::binding {\n",
        *map(_function, operations),
        "}  // namespace plait::binding\n",
    ]
    return {"python/binding/operations.cpp": "\n".join(parts)}
