import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # The engines' own kernels around plait's then run on the CPU.
pytest.register_assert_rewrite("models", "vllm_engine", "sglang_engine")
