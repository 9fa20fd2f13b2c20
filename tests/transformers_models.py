"""Small random models of each family, and a float64 forward for their recurrent layers."""

import copy
import functools
import itertools
import warnings

import pytest
import tokenizers
import torch
import transformers

from plait.bench import reference
from plait.integrations.transformers import enable

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
VOCABULARY = 61
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24}
_MAMBA = _ATTENTION | {
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 24,
    "mamba_chunk_size": 16,
}
_FALCON = _MAMBA | {
    "num_hidden_layers": 2,
    "mamba_d_ssm": 96,
    "ssm_in_multiplier": 0.8,
    "ssm_multipliers": [0.9, 1.1, 0.7, 1.3, 1.2],
}
_THREE_LAYERS = ["linear_attention", "full_attention", "linear_attention"]
_QWEN = _ATTENTION | {
    "num_hidden_layers": 3,
    "layer_types": _THREE_LAYERS,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
#: Every expert takes every token, so that no rounding changes which do.
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN4 = _QWEN | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_KDA = _ATTENTION | {
    "num_hidden_layers": 3,
    "layer_types": _THREE_LAYERS,
    "mlp_layer_types": ["dense"] * 3,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_KDA_HEADS = {"linear_num_heads": 3, "linear_head_dim": 16}
_GLM = {"qk_rope_head_dim": 0, "q_lora_rank": 16, "index_head_dim": 16, "index_n_heads": 2}
_BAILING = _KDA | {"head_dim": 24, "num_mtp_layers": 0}
_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
_VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 8}

#: The model type and its config. Each has two recurrent layers.
FAMILIES = {
    "mamba2": (
        "mamba2",
        {"num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "state_size": 24, "n_groups": 2}
        | {"chunk_size": 16},
    ),
    "nemotron_h": (
        "nemotron_h",
        _ATTENTION
        | {"hybrid_override_pattern": "M*-M", "head_dim": 16, "chunk_size": 16, "n_groups": 2}
        | {"mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 16}
        | {"time_step_min": 1e-9},
    ),
    "granite": (
        "granitemoehybrid",
        _MAMBA
        | {"num_hidden_layers": 3, "layer_types": _THREE_LAYERS, "mamba_n_groups": 1}
        | {"num_local_experts": 0, "shared_intermediate_size": 24},
    ),
    "bamba": (
        "bamba",
        _MAMBA
        | {"num_hidden_layers": 3, "attn_layer_indices": [1], "mamba_d_conv": 3}
        | {"mamba_conv_bias": False},
    ),
    "zamba2": (
        "zamba2",
        _ATTENTION
        | {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"]}
        | {"n_mamba_heads": 4, "mamba_d_state": 16, "chunk_size": 16, "time_step_min": 1e-9},
    ),
    "falcon_h1": ("falcon_h1", _FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
    "falcon_h1_norm_first": ("falcon_h1", _FALCON | {"mamba_rms_norm": True}),
    "falcon_h1_no_norm": ("falcon_h1", _FALCON | {"mamba_rms_norm": False}),
    "qwen3_next": ("qwen3_next", _QWEN | _EXPERTS),
    "qwen3_5": ("qwen3_5_text", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN | _EXPERTS),
    "qwen4": ("qwen4_text", _QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_exp": ("qwen4_exp_text", _QWEN4 | _EXPERTS),
    "qwen4_moe": ("qwen4_moe_text", _QWEN4 | _EXPERTS),
    "lara_mini": ("lara_mini", _QWEN | _EXPERTS),
    "olmo_hybrid": ("olmo_hybrid", _QWEN | {"linear_num_key_heads": 4}),
    "kimi_linear": ("kimi_linear", _KDA | _KDA_HEADS),
    "glm5_next": ("glm5_next", _KDA | _KDA_HEADS | _GLM | {"hc_mult": 2, "hc_sinkhorn_iters": 2}),
    "bailing": ("bailing_hybrid", _BAILING | {"kda_lower_bound": -2.0}),
    "bailing_unbounded": ("bailing_hybrid", _BAILING | {"kda_safe_gate": False}),
}

every_family = pytest.mark.parametrize("family", FAMILIES)
each_recurrence = pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5", "kimi_linear"])
needs_rollback = pytest.mark.skipif(RELEASE < (5, 26), reason="its caches cannot be rolled back")
#: Of fp32 logits, in norm. A wrong token or state is off by 1e-2 or more.
FP32_ERROR = 2e-5
#: A prefill, two steps, a further chunk, and two steps.
LENGTHS, ENDS = [46, 11, 29], [37, 38, 39, 44, 45, 46]


def recurrent_layers(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "conv1d")}


def sparse_layers(model):
    """Qwen4's. plait takes them in 16 bits."""
    kinds = ("Qwen4TextAttention", "Qwen4ExpTextAttention", "Qwen4MoeTextAttention")
    return {name: each for name, each in model.named_modules() if type(each).__name__ in kinds}


def norm_of(layer):
    return layer.o_norm if hasattr(layer, "o_norm") else layer.norm


def build(family, **changes):
    """No weight of a recurrent layer is left at 0 or 1, and states last for many tokens."""
    model_type, config = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config, models = _COMMON | config | changes, transformers.AutoModelForCausalLM
    if family == "glm5_next":  # It comes only with its vision tower.
        config = {"text_config": config, "vision_config": _VISION}
        models = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = models.from_config(config).eval()
        for layer in recurrent_layers(model).values():
            for name, weight in layer.named_parameters():
                if name.endswith(("A_log", "dt_bias")):
                    weight.uniform_(-2, 0)
                elif name.endswith(("D", "norm.weight")):
                    weight.uniform_(0.5, 1.5)
                else:
                    weight.normal_(0, 0.5 if name.startswith("conv1d") else 0.2)
    return model


_built = functools.cache(build)


def model_of(family, dtype=torch.float32):
    return copy.deepcopy(_built(family)).to(dtype)


def on_plait(model, device, **options):
    """A copy. The stock model stays on the CPU, where transformers takes no other kernels."""
    model = copy.deepcopy(model).to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", r"(?s).*\nleft \S*self_attn: (its weights are|plait knows)"
        )
        report = enable(model, **options)
    assert [name for name in report.taken if name not in report.sparse] == [
        *recurrent_layers(model)
    ]
    return model


def _convolved(m, x):
    past = x.new_zeros(x.shape[1], m.conv_kernel_size)
    return reference.causal_conv1d(past, x.T, m.conv1d.weight[:, 0], m.conv1d.bias, "silu")[0].T


def _mamba(m, hidden):
    projection = m.in_proj(hidden * getattr(m, "ssm_in_multiplier", 1))
    if hasattr(m, "mup_vector"):
        projection = projection * m.mup_vector[0]
    width, vectors = m.intermediate_size, m.n_groups * m.ssm_state_size
    z, x, dt = projection.split([width, m.conv_dim, m.num_heads], 1)
    x, B, C = _convolved(m, x).split([width, vectors, vectors], 1)
    y, _ = reference.mamba_scan(
        torch.zeros(m.num_heads, m.head_dim, m.ssm_state_size),
        x.unflatten(1, (m.num_heads, -1)), dt, -m.A_log.exp(),
        B.unflatten(1, (m.n_groups, -1)), C.unflatten(1, (m.n_groups, -1)),
        m.D, None, m.dt_bias, True, m.time_step_limit,
    )  # fmt: skip
    if isinstance(m.norm, torch.nn.Identity):
        return y.flatten(1) * z * z.sigmoid()
    grouped = hasattr(m.norm, "group_size") or hasattr(m.norm, "n_groups")
    return reference.gated_rms_norm(
        y.flatten(1), m.norm.weight, z, width // m.n_groups if grouped else width,
        m.norm.variance_epsilon, norm_before_gate=getattr(m.norm, "norm_before_gate", False),
    )  # fmt: skip


def _delta_rule(m, hidden):
    if hasattr(m, "in_proj_ba"):
        parts = m.fix_query_key_value_ordering(
            m.in_proj_qkvz(hidden[None]), m.in_proj_ba(hidden[None])
        )
        *qkv, z, b, a = (part[0].flatten(1) for part in parts)
    elif hasattr(m, "q_proj"):
        *qkv, z, b, a = (getattr(m, f"{name}_proj")(hidden) for name in "qkvgba")
    else:
        *qkv, z, b, a = (getattr(m, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a"))
    q, k, v = _convolved(m, torch.cat(qkv, 1)).split([m.key_dim, m.key_dim, m.value_dim], 1)
    y, _ = reference.delta_rule_scan(
        torch.zeros(m.num_v_heads, m.head_v_dim, m.head_k_dim),
        q=q.unflatten(1, (m.num_k_heads, -1)), k=k.unflatten(1, (m.num_k_heads, -1)),
        v=v.unflatten(1, (m.num_v_heads, -1)),
        a=a, b=b, A_log=m.A_log, dt_bias=m.dt_bias, use_qk_l2norm=True,
        beta_scale=2 if getattr(m, "allow_neg_eigval", False) else 1,
    )  # fmt: skip
    return _normed(norm_of(m), y, z)


def _kda(m, hidden):
    """The decay is from the model's own forget gate."""
    qkv = torch.cat([m.q_proj(hidden), m.k_proj(hidden), m.v_proj(hidden)], 1)
    q, k, v = _convolved(m, qkv).unflatten(1, (3, m.num_heads, -1)).unbind(1)
    y, _ = reference.delta_rule_scan(
        torch.zeros(m.num_heads, m.head_dim, m.head_dim), q=q, k=k, v=v,
        log_alpha=m.forget_gate(hidden[None])[0], b=m.b_proj(hidden), use_qk_l2norm=True,
    )  # fmt: skip
    z = m.g_proj(hidden) if hasattr(m, "g_proj") else m.g_b_proj(m.g_a_proj(hidden))
    return _normed(m.o_norm, y, z)


def _normed(norm, y, z):
    return reference.gated_rms_norm(
        y, norm.weight, z.view(y.shape), None, norm.variance_epsilon, norm.activation, True
    ).flatten(1)


def _float64_forward(m, hidden_states, **_):
    mix = _mamba if hasattr(m, "D") else _kda if hasattr(m, "forget_gate") else _delta_rule
    return (m.o_proj if hasattr(m, "o_proj") else m.out_proj)(mix(m, hidden_states[0]))[None]


def float64_logits(model, tokens, mask):
    """Of the tokens that are not padding: each row alone, token by token, with no cache."""
    model = copy.deepcopy(model).to("cpu", torch.float64)
    model.set_experts_implementation("eager")
    for layer in recurrent_layers(model).values():
        layer.forward = functools.partial(_float64_forward, layer)
    rows = (row[kept == 1][None] for row, kept in zip(tokens, mask, strict=True))
    return torch.cat([model(row, use_cache=False).logits[0].double() for row in rows])


def require_attention_that_skips_pads(family):
    if family == "glm5_next" and RELEASE < (5, 26):
        pytest.skip("this release's GLM5-Next attends to pads that are not on the left")


def left_padded(lengths):
    """Tokens and their mask."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return torch.randint(2, VOCABULARY, mask.shape) * mask, mask


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


def cache_argument(model, cache):
    older = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    return {older if RELEASE < (5, 26) else "cache": cache}


def feed(model, cache, tokens, mask, start, end):
    """The logits of tokens `start` to `end`, after a cache of those before."""
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(
        tokens[:, start:end], attention_mask=mask[:, :end], position_ids=positions[:, start:end],
        use_cache=cache is not None, **cache_argument(model, cache),
    ).logits.cpu()  # fmt: skip


def logits_in_pieces(model, tokens, mask, ends):
    """Of the tokens that are not padding, from one cached call for each piece."""
    cache = new_cache(model)
    pieces = [feed(model, cache, tokens, mask, *span) for span in itertools.pairwise([0, *ends])]
    return torch.cat(pieces, 1)[mask == 1]


def generated(model, tokens, mask, **options):
    return model.generate(
        tokens.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=8,
        do_sample=False, output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip


def assert_same_generation(ours, theirs, error=FP32_ERROR):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    logits, expected = (torch.cat(each.logits).cpu() for each in (ours, theirs))
    assert reference.relative_error(logits, expected.double()) < error


def save_tokenizer(folder):
    """Each token is a word, its own number. Like many, it has none for padding."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(
        folder
    )
