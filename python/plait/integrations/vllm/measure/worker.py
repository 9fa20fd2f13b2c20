"""What the commands ask of a worker, which may be in another process. vLLM adds it to its class."""

import collections
from typing import Any
from unittest import mock


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union. Kernels overlap, on streams or by dependent launch."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class Queries:
    vllm_config: Any
    model_runner: Any

    def runs_plait(self) -> bool:
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return any(
            getattr(layer, "plait_layout", None)
            or getattr(getattr(layer, "backend", None), "name", None) == "PLAIT"
            for layer in layers
        )

    def requests_that_fit(self, context: int) -> int:
        """By vLLM's own count of the blocks that each holds."""
        from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

        config, caches = self.vllm_config, self.model_runner.kv_cache_config
        with mock.patch.object(config.model_config, "max_model_len", context):
            return int(get_max_concurrency_for_kv_cache_config(config, caches))

    def start_timing_kernels(self) -> None:
        from torch import profiler

        self._kernel_profile = profiler.profile(activities=[profiler.ProfilerActivity.CUDA])
        self._kernel_profile.start()

    def stop_timing_kernels(self) -> tuple[float, dict[str, list[float]]]:
        """Microseconds: those in which the GPU was busy, and of each call of each kernel."""
        import torch

        torch.cuda.synchronize()
        self._kernel_profile.stop()
        spans, calls = [], collections.defaultdict(list)
        for event in self._kernel_profile.events():
            if event.device_type.name == "CUDA":
                spans.append((event.time_range.start, event.time_range.end))
                calls[event.name].append(event.time_range.elapsed_us())
        return covered(spans), dict(calls)
