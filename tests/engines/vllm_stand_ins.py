"""The worker and the attention that vllm_on_cpu.py names."""

import vllm.v1.worker.cpu.shm  # noqa: F401  (streams and events that do nothing)

# isort: split
import contextlib

import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.worker import gpu_worker, mamba_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        self.model_runner._dummy_run(16, skip_attn=True, is_profile=True)
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)


class Attention(triton_attn.TritonAttentionImpl):
    """In PyTorch, since the interpreter would take minutes."""

    def do_kv_cache_update(self, layer, key, value, cache, slots):
        live, size = (slots >= 0).nonzero()[:, 0], cache.shape[2]
        cache[slots[live] // size, :, slots[live] % size] = torch.cat([key, value], -1)[live]

    def forward(self, layer, query, key, value, cache, m, output, **scales):
        if m is None:
            return output.zero_()
        offsets = m.query_start_loc.tolist()
        for start, end, total, blocks in zip(
            offsets, offsets[1:], m.seq_lens.tolist(), m.block_table, strict=False
        ):
            pages = cache[blocks[: -(-total // cache.shape[2])]]
            keys, values = pages.transpose(0, 1).flatten(1, 2)[:, :total].float().chunk(2, -1)
            mask = torch.ones(end - start, total, dtype=torch.bool).tril(total - (end - start))
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1).float(), keys, values, mask, scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)  # fmt: skip
        return output


class AttentionBackend(triton_attn.TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention


mamba_utils._TEMPORAL_TILES = 1  # The interpreter runs a grid's programs one by one.
