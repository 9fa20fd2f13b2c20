"""Arguments that many operations have, at the top level of their structs."""

from api.declare import FLAG, TEXT, Argument, written

WORKSPACE = written(
    "workspace",
    "uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one "
    "if it is absent and needed.",
    None,
)


def out(shape: str) -> Argument:
    return written("out", f"{shape} Python allocates it if it is absent.")


def algorithm(*names: str, since: int = 1) -> Argument:
    *others, last = (f'"{name}"' for name in ("auto", *names))
    return Argument("algorithm", TEXT, f"{', '.join(others)} or {last}.", "auto", since=since)


def enable_pdl(since: int = 1) -> Argument:
    doc = "Launches as a programmatic dependent of the kernel before (sm_90 and later)."
    return Argument("enable_pdl", FLAG, doc, False, since=since)
