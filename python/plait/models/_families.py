"""Each family's field names, and the defaults that transformers gives them."""

import functools
from collections.abc import Callable
from typing import Any

from plait.models._fields import MOST_LAYERS, Fields
from plait.models.shapes import (
    MOST_NORMED,
    AttentionShape,
    DeltaRuleShape,
    Mamba2Shape,
    SparseShape,
)

_MOST_HEADS = 1024
_DELTA_NET_SIZES = [
    f"linear_{size}"
    for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
]
_SILU = dict.fromkeys(["silu", "swish"], "silu")


def _layer_types(recurrent: str, attention: str) -> dict[str, str]:
    older = {"mamba": recurrent, "attention": attention}
    return {"linear_attention": recurrent, "full_attention": attention} | older


_EACH_WITH_MLP = _layer_types("recurrent mlp", "attention mlp")
_INDEXED = ["indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"]
#: For a model whose attention is latent, which plait does not compute.
_WITHOUT_ATTENTION = _layer_types("recurrent mlp", "mlp") | dict.fromkeys(_INDEXED, "mlp")
#: Fields of a `Model`.
_Parts = dict[str, Any]
#: A field's name and default.
_Field = tuple[str, int]


def _require_silu(c: Fields, name: str) -> None:
    c.choice(name, "silu", _SILU)


def _mamba2_parts(
    c: Fields, heads: _Field, head_dim: _Field, dstate: _Field, groups: _Field, normed: bool = True
) -> _Parts:
    all_heads, all_groups = c.size(*heads, _MOST_HEADS), c.size(*groups, _MOST_HEADS)
    c.require_divisor(groups[0], all_groups, heads[0], all_heads)
    shape = Mamba2Shape(
        c.shard(heads[0], all_heads),
        c.size(*head_dim, 1024),
        c.size(*dstate, 256),
        c.shard(groups[0], all_groups, copied_when=all_groups == 1),
    )
    normed = normed and all_groups % c.tp == 0
    if normed and all_heads * shape.head_dim > all_groups * MOST_NORMED:
        c.refuse(groups[0], all_groups, f"enough for norm groups of up to {MOST_NORMED} channels")
    return {"recurrence": shape, "normed": normed, "norm_before_gate": False}


def _conv_parts(c: Fields, width: str, bias: bool) -> _Parts:
    return {"conv_width": c.size(width, 4, 8, least=2), "conv_bias": bias}


def _stack_parts(
    c: Fields, blocks: tuple[str, ...], heads: int, kv_heads: int | None, head_dim: _Field
) -> _Parts:
    """`kv_heads` is None where by default each head has its own."""
    if "attention" not in blocks:
        return {"blocks": blocks, "attention": None}
    query, kv = "num_attention_heads", "num_key_value_heads"
    heads = c.size(query, heads, _MOST_HEADS)
    kv_heads = c.size(kv, heads if c.is_null(kv) else kv_heads or heads, heads, -(-heads // 64))
    c.require_divisor(kv, kv_heads, query, heads)
    shape = AttentionShape(
        c.shard(query, heads),
        c.shard(kv, kv_heads, copied_when=c.tp % kv_heads == 0),
        c.size(*head_dim, 256, step=8),
    )
    return {"blocks": blocks, "attention": shape}


def _per_head(c: Fields, width: int, name: str, default: int) -> int:
    return width // c.size(name, default, _MOST_HEADS)


def _mamba2(c: Fields, hidden: int) -> _Parts:
    _require_silu(c, "hidden_act")
    return (
        _mamba2_parts(c, ("num_heads", 128), ("head_dim", 64), ("state_size", 128), ("n_groups", 8))
        | _conv_parts(c, "conv_kernel", c.flag("use_conv_bias", True))
        | {"blocks": ("recurrent",) * len(c.layers(64)), "attention": None}
    )


def _nemotron_h(c: Fields, hidden: int) -> _Parts:
    _require_silu(c, "mamba_hidden_act")
    name = c.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    meanings = _layer_types("recurrent", "attention") | {"moe": "mlp", "mlp": "mlp"}
    if name == "hybrid_override_pattern":
        meanings = {"M": "recurrent", "*": "attention", "E": "mlp", "-": "mlp"}
    sizes = ("mamba_num_heads", 128), ("mamba_head_dim", 64), ("ssm_state_size", 128)
    bias = c.flag(c.spelling("mamba_conv_bias", "use_conv_bias"), True)
    return (
        _mamba2_parts(c, *sizes, (c.spelling("mamba_n_groups", "n_groups"), 8))
        | _conv_parts(c, c.spelling("mamba_d_conv", "conv_kernel"), bias)
        | _stack_parts(c, c.blocks(name, "ME*-", meanings), 32, 8, ("head_dim", 128))
    )


def _bamba_like(
    c: Fields,
    hidden: int,
    blocks: tuple[str, ...],
    kv_heads: int | None = 8,
    inner: int | None = None,
    normed: bool = True,
) -> _Parts:
    _require_silu(c, "hidden_act")
    inner = inner or c.size("mamba_expand", 2, 64) * hidden
    head_dim = "mamba_d_head", _per_head(c, inner, "mamba_n_heads", 128)
    sizes = ("mamba_n_heads", 128), head_dim, ("mamba_d_state", 256), ("mamba_n_groups", 1)
    attention_dim = "head_dim", _per_head(c, hidden, "num_attention_heads", 32)
    return (
        _mamba2_parts(c, *sizes, normed)
        | _conv_parts(c, "mamba_d_conv", c.flag("mamba_conv_bias", True))
        | _stack_parts(c, blocks, 32, kv_heads, attention_dim)
    )


def _bamba(c: Fields, hidden: int) -> _Parts:
    types = c.types_with_attention_at("attn_layer_indices", c.layers(32))
    return _bamba_like(c, hidden, tuple(" ".join(map(_EACH_WITH_MLP.__getitem__, types)).split()))


def _granite(c: Fields, hidden: int) -> _Parts:
    name = c.spelling("layers_block_type", "layer_types")
    blocks = c.blocks(name, ["mamba"] * len(c.layers(32)), _EACH_WITH_MLP)
    return _bamba_like(c, hidden, blocks, kv_heads=None)


def _falcon_h1(c: Fields, hidden: int) -> _Parts:
    inner = None if c.is_null("mamba_d_ssm") else c.size("mamba_d_ssm", 1024, 1 << 20)
    normed = c.flag("mamba_rms_norm", False)
    blocks = ("recurrent", "attention", "mlp") * len(c.layers(32))
    parts = _bamba_like(c, hidden, blocks, inner=inner, normed=normed)
    norm_first = normed and c.flag("mamba_norm_before_gate", True)
    if norm_first and not parts["normed"]:
        c.refuse("mamba_norm_before_gate", True, f"false, as --tp {c.tp} splits the norm's group")
    return parts | {"norm_before_gate": norm_first}


def _zamba2(c: Fields, hidden: int) -> _Parts:
    usual = ["hybrid" if i in (*range(6, 43, 6), 47, 51) else "mamba" for i in range(54)]
    meanings = dict.fromkeys(["linear_attention", "mamba"], "recurrent")
    meanings["hybrid"] = "attention mlp recurrent"
    blocks = c.blocks(c.spelling("layer_types", "layers_block_type"), usual, meanings)
    inner = c.size("mamba_expand", 2, 64) * hidden
    head_dim = "mamba_headdim", _per_head(c, inner, "n_mamba_heads", 8)
    attention_dim = "attention_head_dim", _per_head(c, 2 * hidden, "num_attention_heads", 32)
    sizes = ("n_mamba_heads", 8), head_dim, ("mamba_d_state", 64), ("mamba_ngroups", 1)
    return (
        _mamba2_parts(c, *sizes)
        | _conv_parts(c, "mamba_d_conv", c.flag("use_conv_bias", True))
        | _stack_parts(c, blocks, 32, None, attention_dim)
    )


def _every(c: Fields, name: str, interval: int, layers: int) -> list[str]:
    """The layer types when attention comes at an interval."""
    interval = c.size(name, interval, MOST_LAYERS)
    return ["mamba" if (i + 1) % interval else "attention" for i in c.layers(layers)]


def _delta_rule_parts(
    c: Fields, key_heads: _Field, value_heads: _Field, key_dim: _Field, value_dim: _Field
) -> _Parts:
    keys, values = c.size(*key_heads, _MOST_HEADS), c.size(*value_heads, _MOST_HEADS)
    c.require_divisor(key_heads[0], keys, value_heads[0], values)
    shape = DeltaRuleShape(
        c.shard(key_heads[0], keys),
        c.shard(value_heads[0], values),
        c.size(*key_dim, 256),
        c.size(*value_dim, 512),
    )
    return {"recurrence": shape, "normed": True, "norm_before_gate": True}


def _gated_delta_net(c: Fields, *defaults: int) -> _Parts:
    _require_silu(c, "hidden_act")
    sizes = zip(_DELTA_NET_SIZES, defaults, strict=True)
    return _delta_rule_parts(c, *sizes) | _conv_parts(c, "linear_conv_kernel_dim", False)


def _qwen(
    c: Fields, hidden: int, layers: int, kv_heads: int, meanings: dict[str, str] = _EACH_WITH_MLP
) -> _Parts:
    blocks = c.blocks("layer_types", _every(c, "full_attention_interval", 4, layers), meanings)
    return (
        _gated_delta_net(c, 16, 32, 128, 128)
        | _stack_parts(c, blocks, 16, kv_heads, ("head_dim", 256))
        | {"gate_activation": c.choice("output_gate_type", "silu", _SILU | {"sigmoid": "sigmoid"})}
    )


def _qwen4(c: Fields, hidden: int, index_heads: int | None) -> _Parts:
    """A family with no default indexer attends densely unless its config has one."""
    parts = _qwen(c, hidden, 40, 2, _EACH_WITH_MLP | dict.fromkeys(_INDEXED, "attention mlp"))
    if parts["attention"] is None or not (index_heads or c.has("indexer_n_heads")):
        return parts

    def size(name: str, default: int, most: int, step: int = 1) -> int:
        return c.size(f"indexer_{name}", default if index_heads else None, most, step=step)

    run_length = size("compress_ratio", 4, 64)
    size("kv_heads", 1, 1)
    indexer = size("n_heads", index_heads or 0, 64), size("head_dim", 256, 256, step=8)
    top_k = size("budget", 2048, 4096 * run_length, step=run_length) // run_length
    return parts | {
        "blocks": tuple(block for block in parts["blocks"] if block != "attention"),
        "attention": None,
        "sparse": SparseShape._make((*parts["attention"], *indexer, run_length, top_k)),
    }


def _olmo(c: Fields, hidden: int) -> _Parts:
    c.derived |= {*_DELTA_NET_SIZES}
    heads, layers = c.size("num_attention_heads", 30, _MOST_HEADS), c.layers(32)
    key_dim = _per_head(c, 3 * hidden // 4, "linear_num_key_heads", heads)
    value_dim = 2 * c.size("linear_key_head_dim", key_dim, 256)
    usual = ["attention" if i % 4 == 3 or i + 1 == len(layers) < 4 else "mamba" for i in layers]
    blocks = c.blocks("layer_types", usual, _EACH_WITH_MLP)
    stack = _stack_parts(c, blocks, heads, None, ("head_dim", hidden // heads))
    return _gated_delta_net(c, heads, heads, key_dim, value_dim) | stack


def _kda(c: Fields, heads: _Field, dim: _Field, width: str, usual: list[str]) -> _Parts:
    # Kimi K3's "situ" is its MLP's alone, and its convolution has SiLU.
    c.choice("hidden_act", "silu", _SILU | {"situ": "silu"})
    blocks = c.blocks("layer_types", usual, _WITHOUT_ATTENTION)
    return (
        _delta_rule_parts(c, heads, heads, dim, dim)
        | _conv_parts(c, width, False)
        | {"blocks": blocks, "attention": None, "per_channel": True, "gate_activation": "sigmoid"}
    )


def _kimi_like(c: Fields, heads: int, usual: list[str]) -> _Parts:
    return _kda(
        c,
        (c.spelling("linear_attn_config.num_heads", "linear_num_heads"), heads),
        (c.spelling("linear_attn_config.head_dim", "linear_head_dim"), 128),
        c.spelling("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"),
        usual,
    )


def _kimi(c: Fields, hidden: int) -> _Parts:
    name, layers = "linear_attn_config.full_attn_layers", c.layers(27)
    usual = range(5, len(layers) + 1, 4)  # It counts layers from 1.
    parts = _kimi_like(c, 32, c.types_with_attention_at(name, range(1, len(layers) + 1), usual))
    bound = "linear_attn_config.gate_lower_bound"  # Kimi K3 has one.
    return parts | {"lower_bound": c.negative(bound, -5) if c.has(bound) else None}


def _glm(c: Fields, hidden: int) -> _Parts:
    name = c.spelling("linear_attn_config.gate_lower_bound", "linear_lower_bound")
    safe = c.has("linear_attn_config") and c.flag("linear_attn_config.safe_gate", True)
    bounded = safe or not c.is_null(name)
    usual = ["attention" if i % 4 == 3 else "mamba" for i in c.layers(45)]
    return _kimi_like(c, 64, usual) | {"lower_bound": c.negative(name, -5) if bounded else None}


def _ling(c: Fields, hidden: int) -> _Parts:
    heads = c.spelling("linear_num_heads", "num_attention_heads"), 32
    dim = c.spelling("linear_head_dim", "head_dim"), 128
    width = c.spelling("linear_conv_kernel_dim", "short_conv_kernel_size")
    bound = c.negative("kda_lower_bound", -5) if c.flag("kda_safe_gate", True) else None
    return _kda(c, heads, dim, width, _every(c, "layer_group_size", 6, 42)) | {"lower_bound": bound}


#: By model_type: the reader, and the default hidden_size and vocab_size.
FAMILIES: dict[str, tuple[Callable[[Fields, int], _Parts], int, int]] = {
    "mamba2": (_mamba2, 4096, 32768),
    "nemotron_h": (_nemotron_h, 4096, 131072),
    "granitemoehybrid": (_granite, 4096, 32000),
    "falcon_h1": (_falcon_h1, 4096, 128000),
    "bamba": (_bamba, 4096, 128000),
    "zamba2": (_zamba2, 2560, 32000),
    "qwen3_next": (functools.partial(_qwen, layers=48, kv_heads=2), 2048, 151936),
    "qwen3_5": (functools.partial(_qwen, layers=32, kv_heads=4), 4096, 248320),
    "qwen3_5_moe": (functools.partial(_qwen, layers=40, kv_heads=2), 2048, 248320),
    "qwen4": (functools.partial(_qwen4, index_heads=16), 2048, 248320),
    "qwen4_moe": (functools.partial(_qwen4, index_heads=4), 2048, 248320),
    "qwen4_exp": (functools.partial(_qwen4, index_heads=None), 2048, 248320),
    "olmo_hybrid": (_olmo, 3840, 100352),
    "kimi_linear": (_kimi, 2304, 163840),
    "bailing_hybrid": (_ling, 2560, 157184),
    "glm5_next": (_glm, 4096, 154880),
}
