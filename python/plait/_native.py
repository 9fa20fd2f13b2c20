"""The C++ library, and the switches that change what this thread's calls of it do."""

import contextlib
import importlib
import importlib.util
import os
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


@contextlib.contextmanager
def tuned(**parameters: int) -> Iterator[None]:
    """Overrides the planner's tile parameters on this thread, for sweeps and tests."""
    library.set_tuning(len(parameters), *(part for pair in parameters.items() for part in pair))
    try:
        yield
    finally:
        library.set_tuning(0)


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
