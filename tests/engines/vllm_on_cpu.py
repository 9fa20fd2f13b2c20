"""Importing this lets vLLM's whole GPU engine run on CPU tensors, with Triton's interpreter.

The scheduler, the model runner, its copies between blocks and its samplers are vLLM's own. Only the
device and attention are stand-ins.
"""

import os

os.environ.update(
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # With which vLLM keeps Triton although it finds no driver.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)


import vllm.platforms  # Only now: vLLM reads the environment as it is imported.


class Platform(vllm.platforms.interface.UnspecifiedPlatform):
    """Not vLLM's CPU platform, whose layers go around the code that a GPU runs."""

    device_type = device_name = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def current_device(cls):
        return "cpu"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm_stand_ins.AttentionBackend"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm_stand_ins.Worker"
        config.compilation_config.custom_ops = ["none"]


vllm.platforms.current_platform = Platform()
