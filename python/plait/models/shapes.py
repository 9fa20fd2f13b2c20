"""Real models' layer sizes, on one GPU unless named otherwise. Importing this needs no PyTorch."""

from typing import NamedTuple


class Mamba2Shape(NamedTuple):
    heads: int
    head_dim: int
    dstate: int
    groups: int

    @property
    def conv_channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.dstate


MAMBA2 = {
    "nemotron-3-nano": Mamba2Shape(64, 64, 128, 8),
    "nemotron-nano-v2": Mamba2Shape(128, 80, 128, 8),
    "nemotron-h-8b": Mamba2Shape(128, 64, 128, 8),
    "nemotron-h-56b": Mamba2Shape(256, 64, 256, 8),
    "granite-4-350m": Mamba2Shape(48, 32, 128, 1),
    "granite-4-tiny": Mamba2Shape(48, 64, 128, 1),
    "granite-4-small-tp8": Mamba2Shape(16, 64, 128, 1),
    "granite-4-small": Mamba2Shape(128, 64, 128, 1),
    "falcon-h1-1.5b": Mamba2Shape(48, 64, 256, 1),
    "falcon-h1-7b": Mamba2Shape(24, 128, 256, 1),
}


class DeltaRuleShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


DELTA_RULE = {
    "qwen3.5-35b": DeltaRuleShape(16, 32, 128, 128),
    "qwen3.5-27b": DeltaRuleShape(16, 48, 128, 128),
    "qwen3.5-122b-tp8": DeltaRuleShape(2, 8, 128, 128),
    "olmo-hybrid": DeltaRuleShape(30, 30, 96, 192),
    "kimi-linear": DeltaRuleShape(32, 32, 128, 128),
    "kimi-k3-tp8": DeltaRuleShape(12, 12, 128, 128),
    "glm-5.3-flash": DeltaRuleShape(64, 64, 128, 128),
}
#: Those that decay each key channel apart.
KDA = {"kimi-linear", "kimi-k3-tp8", "glm-5.3-flash"}


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


ATTENTION = {
    "nemotron-3-nano": AttentionShape(32, 2, 128),
    "nemotron-nano-v2": AttentionShape(40, 8, 128),
    "nemotron-h-8b": AttentionShape(32, 8, 128),
    "granite-4-350m": AttentionShape(12, 4, 64),
    "falcon-h1-7b": AttentionShape(12, 2, 128),
    "qwen3.5-35b": AttentionShape(16, 2, 256),
    "qwen3.5-27b": AttentionShape(24, 4, 256),
    "olmo-hybrid": AttentionShape(30, 30, 128),
    "zamba2": AttentionShape(32, 32, 160),
    "gpt-oss": AttentionShape(64, 8, 64),
}


class SparseShape(NamedTuple):
    """Attention over the `top_k` runs of tokens that an indexer picks."""

    heads: int
    kv_heads: int
    head_dim: int
    index_heads: int
    index_dim: int
    run_length: int
    top_k: int


SPARSE = {"qwen3.8-flash-next": SparseShape(24, 2, 256, 4, 128, 4, 512)}

#: One long prompt beside 40 of 1 to 100 tokens.
RAGGED = (*(1 + 37 * i % 100 for i in range(20)), 6000, *(100 - 41 * i % 100 for i in range(20)))

#: The most channels in a group of `plait.gated_rms_norm`.
MOST_NORMED = 16384

CACHE_DTYPES = {"bf16": "bfloat16", "fp8": "float8_e4m3fn", "int8": "int8"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
STATE_FORMATS = DTYPES | {"int16": "int16", "int8": "int8", "byte_planes": "byte_planes"}
