"""Watches plait's operations, for the tests of `plait precompile`."""

import dataclasses
import functools
import inspect

import plait
from plait._native import instead_of_running, library

OPERATIONS = [
    name
    for name in plait.__all__
    if inspect.isfunction(op := getattr(plait, name))
    and op.__module__ != "plait._plan"
    and name != "log_shape"
]
METHODS = {plait.Layer: ["step", "prefill"], plait.Pool: ["accept", "copy", "clear", "settle"]}


@dataclasses.dataclass
class Seen:
    planned: set = dataclasses.field(default_factory=set)
    #: What the planner says that calls like those can need, with their layers' `kernels`.
    listed: set = dataclasses.field(default_factory=set)


def watch(monkeypatch, run):
    """Notes the kernels for sm_90 of each call from now on."""
    seen = Seen()

    def watched(op):
        @functools.wraps(op)
        def call(*args, **kwargs):
            with instead_of_running("list", "sm_90"):
                unwritten = op(*args, **kwargs)
            seen.listed.update(library.last_kernels())
            if args and isinstance(args[0], plait.Layer):
                pool = args[1] if args[1:] else kwargs["pool"]
                seen.listed.update(args[0].kernels(pool, "sm_90"))
            seen.planned.add(plait.explain(op, *args, target="sm_90", **kwargs).kernel)
            return op(*args, **kwargs) if run else unwritten

        return call

    for name in OPERATIONS:
        monkeypatch.setattr(plait, name, watched(getattr(plait, name)))
    for owner, names in METHODS.items():
        for name in names:
            monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    return seen
