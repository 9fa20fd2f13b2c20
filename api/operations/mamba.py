from api.declare import (
    FLAG,
    INTEGER,
    INTERVAL,
    Argument,
    Family,
    Nested,
    Operation,
    tensor,
    written,
)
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

_STATE = written("state", "`[slots, heads, head_dim, dstate]`, updated in place.")
_Z = tensor("z", "Shaped like `x`.", None)
_OUT = out("Shaped like `x`, and may be `x`.")
A = tensor("A", "`[heads]`.")
D = tensor("D", "`[heads]` or `[heads, head_dim]`.", None)
DT_BIAS = tensor("dt_bias", "`[heads]`.", None)
DT_LIMIT = Argument("dt_limit", INTERVAL, "The `(low, high)` to which dt is clamped.", None)
_DT_OPTIONS = [
    Argument("dt_softplus", FLAG, "Whether dt goes through a softplus.", False),
    DT_LIMIT,
]
NORM = layer_norm("`[heads * head_dim]`.", before_gate=False)
NORM_GROUP_SIZE = Argument(
    "norm_group_size", INTEGER, "By default the channels of one group of heads.", None
)

UPDATE = Operation(
    "selective_state_update",
    "ssu::Op",
    "mamba",
    """One Mamba decode step, or up to 16 draft tokens per sequence.

    For each token, head and channel, in fp32:

        dt = clamp(softplus(dt + dt_bias), *dt_limit)
        s = s * exp(A * dt) + dt * x * B
        y = (s . C + D * x) * silu(z)

    Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. If `state` has no heads
    axis (Mamba-1), no tensor has a heads or a groups axis. For Mamba-2, expand `dt`, `A`, `D` and
    `dt_bias` with stride 0.
    """,
    [
        _STATE,
        tensor("x", "`[..., heads, head_dim]`."),
        tensor("dt", "Shaped like `x`."),
        tensor("A", "`[heads, head_dim, dstate]`."),
        tensor("B", "`[..., groups, dstate]`."),
        tensor("C", "Shaped like `B`."),
        tensor("D", "`[heads, head_dim]`.", None),
        _Z,
        tensor("dt_bias", "`[heads, head_dim]`.", None),
        *_DT_OPTIONS,
        _OUT,
        Nested("step", STEP_OPTIONS),
        Nested("storage", STATE_STORAGE),
        algorithm("simple", "vertical", "horizontal"),
        Argument(
            "pad_reads_zero",
            FLAG,
            "A sequence that reads `pad_slot_id` gets the output of a zero state, as in "
            "FlashInfer, and not zeros. It still writes no state. Not with `log`.",
            False,
            since=2,
        ),
    ],
    positional="state x dt A B C D",
    allocate='empty_like("x", x)',
)

LAYER_STEP = Operation(
    "mamba2_layer_step",
    "mamba2_layer::Op",
    "mamba",
    """A layer's decode step, between its input and output projections.

    It is `causal_conv1d_update`, `selective_state_update` and `gated_rms_norm` in one call. `...`
    is as for `selective_state_update`.

"""
    + WINDOW_RULES,
    [
        _STATE,
        written(
            "conv_state",
            "`[slots, channels, columns]`, updated in place. The channels are x, B and C.",
        ),
        tensor("projection", "`[..., width]`, holding z, x, B, C and dt, or all but z."),
        LAYER_CONV,
        A,
        D,
        DT_BIAS,
        *_DT_OPTIONS,
        NORM,
        NORM_GROUP_SIZE,
        out("`[..., heads * head_dim]`."),
        Nested("step", STEP_OPTIONS),
        Nested("storage", STATE_STORAGE),
        CONV_WINDOWS,
        algorithm("cluster", "split"),
        tensor("z", "`[..., heads * head_dim]`, if it is not in the projection.", None, since=2),
    ],
    positional="state conv_state projection conv_weight conv_bias A",
    allocate="empty_rows(projection, state)",
    python_defaults={"A": None},  # Only because it follows conv_bias. None is refused.
    operator_order="state conv_state projection conv norm out step storage "
    "intermediate_conv_windows algorithm",
)

PREFILL = Operation(
    "ssd_prefill",
    "ssd::Op",
    "mamba",
    """The recurrence of `selective_state_update` over packed sequences.

    To work on a slot pool in place, pass it as both `initial_states` and `final_states`, with
    `state_batch_indices`.
    """,
    [
        tensor("x", "`[tokens, heads, head_dim]`."),
        tensor("dt", "`[tokens, heads]`."),
        A,
        tensor("B", "`[tokens, groups, dstate]`."),
        tensor("C", "Shaped like `B`."),
        D,
        _Z,
        DT_BIAS,
        *_DT_OPTIONS,
        Nested("prefill", PREFILL_OPTIONS, "A state is `[heads, head_dim, dstate]`."),
        _OUT,
        WORKSPACE,
        algorithm("wgmma", "mma", "sequential"),
        max_query_len(since=2),
    ],
    positional="x dt A B C",
    allocate='empty_like("x", x)',
)

FAMILY = Family(
    "mamba",
    "The Mamba family. Each operation's page in docs/ gives the maths, shapes and limits.",
    operations=[UPDATE, LAYER_STEP, PREFILL],
)
