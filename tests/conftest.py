import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from harness import HAS_GPU

settings.register_profile(
    "plait",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("plait")
torch.set_num_threads(2)  # Enough to run threaded code, with many test processes side by side.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Keeps test kernels out of the user's cache, unless one was named."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("PLAIT_CACHE_DIR", str(shared / "kernels"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def quick_inductor():
    """Probing for vector instructions takes most of a minute, and a cache would hide changes."""
    import torch._inductor.config

    settings = {"cpp.vec_isa_ok": True, "fx_graph_cache": False, "compile_threads": 1}
    with torch._inductor.config.patch(settings):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_generate_tests(metafunc):
    """`backend` runs a test on each of its module's BACKENDS, unless the test names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any(m.args[0] == "backend" for m in marks):
        backends = [
            pytest.param(backend, marks=[pytest.mark.gpu] if backend.device == "cuda" else [])
            for backend in metafunc.module.BACKENDS
        ]
        metafunc.parametrize("backend", backends, ids=str)


@pytest.fixture(autouse=True)
def _give_back_gpu_memory():
    """Some tests take many GiB, which other workers may need next."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()
