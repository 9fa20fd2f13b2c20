import os

import pytest

from plait.integrations import _serving

os.environ["TRITON_INTERPRET"] = "1"  # The engines' own kernels around plait's then run on the CPU.
pytest.register_assert_rewrite("models", "vllm_engine", "sglang_engine")


@pytest.fixture(autouse=True)
def _nothing_logged_yet():
    _serving._announced.clear()
