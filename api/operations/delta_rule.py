from api.declare import FLAG, NUMBER, Argument, Family, Group, Nested, Operation, tensor, written
from api.operations import mamba
from api.operations.common import WORKSPACE, algorithm, out
from api.operations.conv import CONV_WINDOWS, LAYER_CONV
from api.operations.norm import layer_norm
from api.operations.sequences import (
    PREFILL_OPTIONS,
    STATE_STORAGE,
    STEP_OPTIONS,
    WINDOW_RULES,
    max_query_len,
)

LOWER_BOUND = Argument(
    "lower_bound",
    NUMBER,
    "Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.",
    None,
)
BETA_SCALE = Argument("beta_scale", NUMBER, "Multiplies `sigmoid(b)`.", 1.0)
SCALE = Argument("scale", NUMBER, "Of q. By default `key_dim ** -0.5`.", None)
L2_NORM = Argument(
    "use_qk_l2norm", FLAG, "Divides q and k by the root of 1e-6 plus their sum of squares.", False
)
NORM = layer_norm("`[value_dim]`; each head is normed alone.", before_gate=True)
INTERLEAVED = Argument(
    "interleaved",
    FLAG,
    "`projection` and `ba` hold their parts key head by key head, as in Qwen3-Next.",
    False,
)

GATES = Group(
    "DeltaRuleGates",
    "`...` stands for the leading axes of v. The decay is one of `alpha`, `log_alpha` and `a`, "
    "and the write strength one of `beta` and `b`.",
    [
        tensor("alpha", "`[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.", None),
        tensor("log_alpha", "In place of `alpha`.", None),
        tensor(
            "a",
            "In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.",
            None,
        ),
        tensor("A_log", "`[heads]`.", None),
        tensor("dt_bias", "`[heads]`, or for KDA also `[heads, key_dim]`.", None),
        LOWER_BOUND,
        tensor("beta", "`[..., heads]`. By default 1.", None),
        tensor("b", "In place of `beta`, which is then `beta_scale * sigmoid(b)`.", None),
        BETA_SCALE,
        SCALE,
        L2_NORM,
    ],
)
_STATE = written(
    "state",
    "`[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes may be "
    "the contiguous one.",
)
_K = tensor("k", "Shaped like `q`.")
_OUT = out("Shaped like `v`, and may be `v`.")

UPDATE = Operation(
    "gated_delta_rule_update",
    "delta_step::Op",
    "delta",
    """One decode step, or up to 16 draft tokens per sequence.

    For each token and value head, in fp32:

        S = S * alpha
        S += beta * (v - S @ k) * k.T
        o = S @ (scale * q)

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
    """,
    [
        _STATE,
        tensor("q", "`[..., key_heads, key_dim]`."),
        _K,
        tensor("v", "`[..., heads, value_dim]`."),
        Nested("gates", GATES),
        _OUT,
        Nested("step", STEP_OPTIONS),
        Nested("storage", STATE_STORAGE),
        algorithm("simple", since=2),
    ],
    positional="state q k v",
    allocate='empty_like("v", v)',
)

PREFILL = Operation(
    "gated_delta_rule_prefill",
    "delta_prefill::Op",
    "delta",
    """The recurrence of `gated_delta_rule_update` over packed sequences.

    Below, `...` is `tokens`. KDA has no "wgmma" algorithm.
    """,
    [
        tensor("q", "`[tokens, key_heads, key_dim]`."),
        _K,
        tensor("v", "`[tokens, heads, value_dim]`."),
        Nested("gates", GATES),
        Nested(
            "prefill",
            PREFILL_OPTIONS,
            "A state is `[heads, value_dim, key_dim]`, contiguous along either of the last two.",
        ),
        _OUT,
        WORKSPACE,
        algorithm("wgmma", "mma", "sequential"),
        max_query_len(since=2),
    ],
    positional="q k v",
    allocate='empty_like("v", v)',
)

LAYER_STEP = Operation(
    "gated_delta_rule_layer_step",
    "delta_layer::Op",
    "delta",
    """A layer's decode step, between its input and output projections.

    It is `causal_conv1d_update`, `gated_delta_rule_update` and `gated_rms_norm` in one call. `...`
    is as for `gated_delta_rule_update`.

"""
    + WINDOW_RULES,
    [
        _STATE,
        written(
            "conv_state",
            "`[slots, channels, columns]`, updated in place. The channels are q, k and v.",
        ),
        tensor("projection", "`[..., width]`, holding q, k, v and, if it has room, z."),
        LAYER_CONV,
        tensor("ba", "`[..., 2 * heads]`, holding `b` and `a`.", None),
        tensor(
            "z",
            "`[..., heads * value_dim]`, if it is not in the projection. With neither, there is "
            "no gate.",
            None,
        ),
        INTERLEAVED,
        Nested("gates", GATES),
        NORM,
        out("`[..., heads * value_dim]`."),
        Nested("step", STEP_OPTIONS),
        Nested("storage", STATE_STORAGE),
        CONV_WINDOWS,
        algorithm("cluster", "split"),
    ],
    positional="state conv_state projection conv_weight conv_bias",
    allocate="empty_rows(projection, state)",
    operator_order=mamba.LAYER_STEP.operator_order,
)

FAMILY = Family(
    "delta_rule",
    "Gated DeltaNet and KDA. Each operation's page in docs/ gives the maths, shapes and limits.",
    [GATES],
    [UPDATE, PREFILL, LAYER_STEP],
)
