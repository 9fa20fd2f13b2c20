"""The C++ library, and the switches that change what this thread's calls of it do."""

import contextlib
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

#: A PyTorch tensor, a NumPy array, or any other CPU tensor that exports DLPack.
Tensor: TypeAlias = Any
#: A tensor that the call may write.
Written: TypeAlias = Annotated[Tensor, "written"]

library: Any = importlib.import_module("plait._binding")

_nvidia = importlib.util.find_spec("nvidia")
for _root in (_nvidia and _nvidia.submodule_search_locations) or ():
    for _wheel in ("cu13", "cuda_nvrtc"):
        library.add_compiler_folder(os.path.join(_root, _wheel, "lib"))


_thread = threading.local()


def _set_knobs(knobs: dict[str, int]) -> None:
    library.set_tuning(len(knobs), *(part for pair in knobs.items() for part in pair))
    _thread.knobs = knobs


@contextlib.contextmanager
def tuned(**knobs: int) -> Iterator[None]:
    """Overrides the planner's tile parameters on this thread, for sweeps and tests, in place of any
    outer block's. A call whose plan does not read one of them raises."""
    outer = getattr(_thread, "knobs", {})
    _set_knobs(knobs)
    try:
        yield
    finally:
        _set_knobs(outer)


@contextlib.contextmanager
def instead_of_running(action: str, target: str | None = None) -> Iterator[None]:
    """Makes this thread's operations check their arguments, and then only:

    - "explain": plan, for `library.last_plan()`;
    - "compile": compile the planned kernel into the disk cache;
    - "list": list what any traffic can need, for `library.last_kernels()`;
    - "precompile": list and compile that.
    """
    library.set_action(action, target)
    try:
        yield
    finally:
        library.set_action("run", None)
