"""The schemas of `torch.ops.plait`. An operator takes what the binding's function takes."""

import json
from collections.abc import Sequence

from api.declare import POOL, SCALE, Argument, Family, Operation, operations_of


def _parameter(a: Argument) -> str:
    kind = a.kind.schema + "?" * (a.optional or a.name == "out")
    if a.written:
        kind = kind.replace("Tensor", f"Tensor({a.name}!)")
    if a.since == 1:
        return f"{kind} {a.name}"
    # A program that was exported before it existed does not pass it.
    default = json.dumps(a.default) if isinstance(a.default, str) else a.default
    return f"{kind} {a.name}={default}"


def _parameters(op: Operation) -> list[str]:
    """A schema has no unions, so a scale is a tensor or None, and its number comes later."""
    parameters: list[str] = []
    for version in sorted({a.since for a in op.arguments()}):
        added = [a for a in op.arguments() if a.since == version]
        parameters += map(_parameter, added)
        default = "=1.0" * (version > 1)
        parameters += [f"float {a.name}_number{default}" for a in added if a.kind is SCALE]
        # Compilers keep calls that write one tensor in order, and this one stands for the pool.
        orders = [f"{a.name}_order" for a in added if a.kind is POOL]
        parameters += [f"Tensor({name}!)? {name}{'=None' * (version > 1)}" for name in orders]
    return parameters


def files(families: Sequence[Family]) -> dict[str, str]:
    entries = "".join(
        f"{op.name!r}: [{''.join(f'{each!r},' for each in _parameters(op))}],\n"
        for op in operations_of(families)
    )
    text = f'"""The parameters of each PyTorch operator."""\n\nPARAMETERS = {{\n{entries}}}\n'
    return {"python/plait/_schemas.py": text}
