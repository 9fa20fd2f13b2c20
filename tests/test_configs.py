"""Reading a config.json. The reference is the model that transformers builds from it."""

import json
import re

import pytest
import torch
import transformers

from plait.models import read_model
from plait.models._built_in import ATTENTION_ONLY, NAMES, built_in_model
from plait.models._families import FAMILIES
from plait.models.shapes import ATTENTION, DELTA_RULE, KDA, MAMBA2
from serving_example import CONFIGS

_STACK = {"hidden_size": 96, "vocab_size": 200000, "num_hidden_layers": 3}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}
_MAMBA = _HEADS | {"mamba_n_heads": 12, "mamba_n_groups": 2, "mamba_d_state": 40, "mamba_d_conv": 3}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "linear_conv_kernel_dim": 3,
}
_QWEN = _HEADS | _DELTA | {"head_dim": 32, "full_attention_interval": 2}
_INDEXER = {"indexer_n_heads": 3, "indexer_kv_heads": 1, "indexer_head_dim": 40}
_INDEXER |= {"indexer_budget": 48, "indexer_compress_ratio": 8}
_KDA = {"num_heads": 6, "head_dim": 24, "short_conv_kernel_size": 3}
_NEMOTRON = _HEADS | {"mamba_num_heads": 12, "mamba_head_dim": 8, "ssm_state_size": 40}

#: Fields as a checkpoint has them, none at its default.
CHANGED = [
    ("mamba2", {"num_heads": 12, "head_dim": 16, "state_size": 40, "n_groups": 2}
        | {"conv_kernel": 3}),
    ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*M", "n_groups": 2, "head_dim": 32}),
    ("nemotron_h", _NEMOTRON | {"layers_block_type": ["mamba", "moe", "mlp"], "mamba_n_groups": 3}
        | {"mamba_d_conv": 2, "mamba_conv_bias": False}),
    ("granitemoehybrid", _MAMBA | {"layer_types": ["mamba", "attention", "mamba"]}),
    ("falcon_h1", _MAMBA | {"mamba_d_ssm": 48, "head_dim": 32, "mamba_rms_norm": True}),
    ("falcon_h1", _MAMBA | {"mamba_d_ssm": None, "num_key_value_heads": None}),
    ("bamba", _MAMBA | {"attn_layer_indices": [1], "mamba_expand": 3, "mamba_conv_bias": False}),
    ("zamba2", _HEADS | {"layers_block_type": ["mamba", "hybrid", "mamba"], "n_mamba_heads": 12}
        | {"mamba_ngroups": 2, "mamba_d_state": 40, "mamba_d_conv": 3}),
    ("qwen3_next", _QWEN),
    ("qwen3_next", _QWEN | {"linear_key_head_dim": 60, "linear_value_head_dim": 512}),
    ("qwen4_text", _QWEN | {"layer_types": ["linear_attention", *["qwen_sparse_attention"] * 2]}),
    ("qwen3_5_text", _QWEN),
    ("qwen3_5_moe_text", _QWEN),
    ("qwen4_text", _QWEN | {"output_gate_type": "sigmoid"}),
    ("qwen4_moe_text", _QWEN),
    ("qwen4_moe_text", _QWEN | _INDEXER),
    ("qwen4_exp_text", _QWEN | _INDEXER),
    ("olmo_hybrid", _HEADS | _DELTA),
    ("olmo_hybrid", {"num_attention_heads": 3, "linear_key_head_dim": None}),
    ("kimi_linear", {"linear_attn_config": _KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]}}),
    ("bailing_hybrid", {"num_attention_heads": 8, "head_dim": 24, "short_conv_kernel_size": 3}
        | {"layer_group_size": 2, "kda_lower_bound": -3.0}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    ("glm5_next_text", {"linear_attn_config": _KDA | {"gate_lower_bound": -3.0}}),
    ("glm5_next_text", {"linear_lower_bound": None}),
]  # fmt: skip


def written(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def first(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def built_sizes(config):
    with torch.device("meta"):
        modules = [*transformers.AutoModel.from_config(config.get_text_config()).modules()]
    mixers = [m for m in modules if hasattr(m, "conv1d") and hasattr(m, "conv_kernel_size")]
    m, norm = mixers[0], first(mixers[0], "norm", "o_norm")
    sizes = {"layers": len(mixers), "conv_width": m.conv_kernel_size, "attention": None}
    sizes |= {"conv_bias": m.conv1d.bias is not None, "normed": hasattr(norm, "weight")}
    if hasattr(m, "D"):
        sizes["recurrence"] = m.num_heads, m.head_dim, m.ssm_state_size, m.n_groups
        sizes["norm_before_gate"] = getattr(norm, "norm_before_gate", False)
    elif gate := first(m, "forget_gate"):
        sizes["recurrence"] = m.num_heads, m.num_heads, m.head_dim, m.head_dim
        bound = first(gate, "lower_bound", "safe_gate_lower_bound")
        sizes["lower_bound"] = bound if getattr(gate, "safe_gate", True) else None
    else:
        sizes["recurrence"] = m.num_k_heads, m.num_v_heads, m.head_k_dim, m.head_v_dim
    sizes["per_channel"] = hasattr(m, "forget_gate")
    sizes["gate_activation"] = getattr(norm, "activation", "silu")
    sizes["sparse"] = None
    for m in modules:
        if hasattr(m, "k_proj") and not hasattr(m, "conv1d"):
            widths = m.o_proj.in_features, m.k_proj.out_features
            heads = *(width // m.head_dim for width in widths), m.head_dim
            if i := first(m, "indexer"):
                runs = i.compress_ratio, i.token_budget // i.compress_ratio
                sizes["sparse"] = *heads, i.index_n_heads, i.index_head_dim, *runs
            else:
                sizes["attention"] = heads
    return sizes


def assert_read_as_transformers_does(folder):
    """Both as written, and as transformers saves it again."""
    config = transformers.AutoConfig.from_pretrained(folder)
    expected, model, text = built_sizes(config), read_model(folder), config.get_text_config()
    found = vars(model) | {"layers": model.blocks.count("recurrent")}
    assert {name: found[name] for name in expected} == expected
    assert (model.hidden_size, model.vocab_size) == (text.hidden_size, text.vocab_size)
    config.save_pretrained(folder)
    assert read_model(folder) == model


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults(family, tmp_path):
    fields = {"model_type": family}
    if family == "qwen4_exp":  # transformers cannot build it without an indexer.
        fields["text_config"] = _INDEXER | {"indexer_head_dim": 256}
    assert_read_as_transformers_does(written(tmp_path, fields))


def test_a_sparse_models_ranks_and_its_indexer(tmp_path):
    fields = {"model_type": "qwen4_exp", "num_attention_heads": 24}
    dense = read_model(written(tmp_path, fields))  # As vLLM serves it.
    assert (dense.attention, dense.sparse) == ((24, 2, 256), None)
    assert read_model(written(tmp_path, fields | _INDEXER), 4).sparse == (6, 1, 256, 3, 40, 8, 6)
    for change, message in [
        ({"indexer_n_heads": 4}, "indexer_compress_ratio is not set; expected a whole number"),
        (_INDEXER | {"indexer_budget": 50}, "indexer_budget is 50; expected a multiple of 8"),
        (_INDEXER | {"indexer_kv_heads": 2}, "indexer_kv_heads is 2; expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_model(written(tmp_path, fields | change))


@pytest.mark.parametrize(("family", "fields"), CHANGED, ids=[family for family, _ in CHANGED])
def test_every_field(family, fields, tmp_path):
    assert_read_as_transformers_does(written(tmp_path, {"model_type": family} | _STACK | fields))


#: Published configs, cut to the fields that matter, and what is to be read from each.
PUBLISHED = {
    "Kimi K3": (
        {"model_type": "kimi_k3", "dtype": "bfloat16", "text_config": {
            "model_type": "kimi_linear", "hidden_act": "situ", "hidden_size": 7168,
            "num_hidden_layers": 93, "linear_attn_config": {
                "full_attn_layers": [*range(4, 93, 4), 93], "gate_lower_bound": -5.0,
                "head_dim": 128, "num_heads": 96, "short_conv_kernel_size": 4}}},
        {"recurrence": (96, 96, 128, 128), "layers": 69, "lower_bound": -5, "per_channel": True},
    ),
    "GLM-5.3-Flash": (
        {"model_type": "glm5_next", "text_config": {
            "model_type": "glm5_next_text", "head_dim": 0, "num_hidden_layers": 45,
            "layer_types": (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11
            + ["linear_attention"],
            "linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0}}},
        {"recurrence": (64, 64, 128, 128), "layers": 34, "lower_bound": -5, "attention": None},
    ),
    "Qwen3-Next 80B": (
        {"model_type": "qwen3_next", "full_attention_interval": 4, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_attention_heads": 16,
            "num_hidden_layers": 48, "num_key_value_heads": 2, "torch_dtype": "bfloat16"},
        {"recurrence": (16, 32, 128, 128), "layers": 36, "attention": (16, 2, 256)},
    ),
    "Nemotron-H 56B": (
        {"model_type": "nemotron_h", "attention_head_dim": 128, "hidden_size": 8192,
            "hybrid_override_pattern": "M-M-M-" + "M*-M-M-M-M-" * 10 + "M-", "mamba_head_dim": 64,
            "mamba_num_heads": 256, "mlp_hidden_act": "relu2", "num_attention_heads": 64,
            "ssm_state_size": 256, "time_step_limit": [0.0, float("inf")]},
        {"recurrence": (256, 64, 256, 8), "layers": 54, "attention": (64, 8, 128)},
    ),
    "Falcon-H1 7B": (
        {"model_type": "falcon_h1", "attn_layer_indices": None, "head_dim": 128,
            "hidden_size": 3072, "mamba_d_head": 128, "mamba_d_ssm": 3072, "mamba_n_heads": 24,
            "num_attention_heads": 12, "num_hidden_layers": 44, "num_key_value_heads": 2},
        {"recurrence": (24, 128, 256, 1), "layers": 44, "attention": (12, 2, 128)},
    ),
    "Granite 4 H Tiny": (
        {"model_type": "granitemoehybrid", "hidden_size": 1536, "mamba_d_head": 64,
            "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
            "mamba_d_state": 128, "mamba_n_heads": 48, "num_attention_heads": 12,
            "num_key_value_heads": 4},
        {"recurrence": (48, 64, 128, 1), "layers": 36, "attention": (12, 4, 128)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name, tmp_path):
    fields, expected = PUBLISHED[name]
    model = read_model(written(tmp_path, fields))
    found = vars(model) | {"layers": model.blocks.count("recurrent")}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ATTENTION_ONLY])
def test_a_built_in_model_has_the_benchmarks_shapes(name):
    model = built_in_model(name)
    assert (model.recurrence, model.per_channel) == ((MAMBA2 | DELTA_RULE)[name], name in KDA)
    assert name not in ATTENTION or model.attention == ATTENTION[name]
    assert (model.attention is None) == (name in KDA)


def test_whole_numbers_may_have_a_point(tmp_path):
    fields = {"model_type": "bamba", "num_hidden_layers": 2.0, "attn_layer_indices": [1.0]}
    assert read_model(written(tmp_path, fields)).blocks == ("recurrent", "mlp", "attention", "mlp")


def test_the_size_limit(tmp_path):
    file = written(tmp_path, {"model_type": "mamba2"}) / "config.json"
    file.write_bytes(file.read_bytes().ljust(16 << 20))
    assert read_model(file).family == "mamba2"
    file.write_bytes(b"[" * (1 + (16 << 20)))
    with pytest.raises(ValueError, match="has 16,777,217 bytes; expected a config of up to 16 MiB"):
        read_model(file)


@pytest.mark.parametrize("name", ["nemotron-3-nano", "qwen3.5-35b"])
def test_the_examples_configs_have_the_benchmarks_shapes(name):
    model = read_model(CONFIGS / f"{name}.json")
    assert (model.recurrence, model.attention) == ((MAMBA2 | DELTA_RULE)[name], ATTENTION[name])


@pytest.mark.parametrize(
    ("fields", "tp", "recurrence", "attention", "normed"),
    [
        ({"model_type": "nemotron_h", "num_key_value_heads": 2}, 4, (32, 64, 128, 2), (8, 1), True),
        ({"model_type": "bamba", "attn_layer_indices": [9]}, 4, (32, 64, 256, 1), (8, 2), False),
        ({"model_type": "qwen3_next"}, 8, (2, 4, 128, 128), (2, 1), True),
    ],
)
def test_one_ranks_share(fields, tp, recurrence, attention, normed, tmp_path):
    model = read_model(written(tmp_path, fields), tp)
    assert (model.recurrence, model.attention[:2], model.normed) == (recurrence, attention, normed)


@pytest.mark.parametrize(
    ("fields", "dtypes"),
    [
        ({}, ("bf16", "fp32")),
        ({"torch_dtype": "float16", "mamba_ssm_cache_dtype": "float16"}, ("fp16", "fp16")),
        ({"dtype": "float32", "mamba_ssm_cache_dtype": "auto"}, ("bf16", "fp32")),
        ({"dtype": "float16", "text_config": {"mamba_ssm_dtype": "bfloat16"}}, ("fp16", "bf16")),
    ],
)
def test_dtypes(fields, dtypes, tmp_path):
    model = read_model(written(tmp_path, {"model_type": "qwen3_5"} | fields))
    assert (model.dtype, model.state) == dtypes


@pytest.mark.parametrize(
    ("family", "fields", "tp", "message"),
    [
        (None, {}, 1, "model_type is null; expected one of mamba2, "),
        ("llama", {}, 1, 'model_type is "llama"; expected one of'),
        ("mamba2", {"state_size": 512}, 1, "state_size is 512; expected a whole number from 1 to"),
        ("mamba2", {"num_heads": "64"}, 1, 'num_heads is "64"; expected a whole number'),
        ("mamba2", {"num_heads": float("nan")}, 1, "num_heads is NaN; expected a whole number"),
        ("bamba", {"attn_layer_indices": [1.5]}, 1, "is [1.5]; expected a list of layer numbers"),
        ("mamba2", {"num_heads": None}, 1, "num_heads is null; expected a whole number"),
        ("mamba2", {"num_heads": 8.5}, 1, "num_heads is 8.5; expected a whole number"),
        ("bamba", {"mamba_conv_bias": None}, 1, "mamba_conv_bias is null; expected true or false"),
        ("mamba2", {"num_heads": True}, 1, "num_heads is true; expected a whole number"),
        ("mamba2", {"num_heads": 12}, 1, "n_groups is not set, so it is 8; expected a divisor of"),
        ("mamba2", {"n_groups": 8}, 16, "n_groups is 8; expected a multiple of --tp, which is 16"),
        ("mamba2", {"hidden_act": "gelu"}, 1, 'hidden_act is "gelu"; expected one of silu, swish'),
        ("mamba2", {"use_conv_bias": 1}, 1, "use_conv_bias is 1; expected true or false"),
        ("mamba2", {"dtype": "int8"}, 1, 'dtype is "int8"; expected one of bfloat16'),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, 1, "among M, *, E, -, not 'X'"),
        ("nemotron_h", {"hybrid_override_pattern": "*-"}, 1, "at least one recurrent layer"),
        ("bamba", {"attn_layer_indices": 3}, 1, "attn_layer_indices is 3; expected a list"),
        ("qwen3_5", {"text_config": []}, 1, "text_config is []; expected a JSON object"),
        ("qwen3_5", {"text_config": {"head_dim": 100}}, 1, "text_config.head_dim is 100; expected"),
        ("kimi_linear", {"linear_attn_config": {"head_dim": 0}}, 1, "_config.head_dim is 0; exp"),
        ("bailing_hybrid", {"kda_lower_bound": 5}, 1, "kda_lower_bound is 5; expected a negative"),
    ],
)
def test_a_refusal_names_the_field(family, fields, tp, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_model(written(tmp_path, {"model_type": family} | fields), tp)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    clean, saved = CONFIGS / "small-delta.json", tmp_path / "saved.json"
    saved.write_text(clean.read_text(), encoding, newline="\r\n")
    assert read_model(saved) == read_model(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "this folder has no config.json"),
        (b"", "it is not JSON: Expecting value: line 1"),
        (b'{"a": "\xe9"}', "it is not JSON: 'utf-8' codec"),
        (b"[]", "it holds a list; expected a JSON object"),
    ],
)
def test_what_is_no_config(content, message, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}: {message}")):
        read_model(tmp_path)


def test_a_hub_id(monkeypatch, tmp_path):
    asked, file = [], CONFIGS / "small-delta.json"

    def download(*arguments):
        asked.append(arguments)
        if arguments[0] != "Qwen/Qwen3.5-35B":
            raise OSError("404 Client Error.\nAnd advice.")
        return str(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    assert read_model("Qwen/Qwen3.5-35B") == read_model(file)
    with pytest.raises(ValueError, match=r"no such file or folder, and the hub says: 404 .*r\.$"):
        read_model("Qwen/other")
    for path in ("models/config.json", "./a/b", "a/b/c"):
        with pytest.raises(ValueError, match="there is no such file; expected"):
            read_model(path)
    assert asked == [("Qwen/Qwen3.5-35B", "config.json"), ("Qwen/other", "config.json")]
