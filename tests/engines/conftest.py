import importlib.util
import os

import pytest

from harness import HAS_GPU

# The engines' own kernels around plait's then run on the CPU. SGLang's tests prefer a GPU.
if not (HAS_GPU and importlib.util.find_spec("sglang")):
    os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("models", "vllm_engine", "sglang_engine")
