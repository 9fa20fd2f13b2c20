from api.declare import INTEGER, TEXT, Argument, Family, Group, Nested, Operation, tensor, written
from api.operations.common import WORKSPACE, algorithm, out
from api.operations.sequences import PREFILL_OPTIONS, STEP_OPTIONS, WINDOW_RULES

CONV_FILTER = Group(
    "ConvFilter",
    "The convolution's weights and options.",
    [
        tensor("weight", "`[channels, conv width]`, oldest input first."),
        tensor("bias", "`[channels]`.", None),
        Argument("activation", TEXT, '"silu", or none.', None),
        Argument(
            "history",
            INTEGER,
            "How many of a convolution state's first columns are past inputs. By default one "
            "fewer than the width.",
            None,
        ),
    ],
)
#: In a fused layer.
LAYER_CONV = Nested(
    "conv",
    CONV_FILTER,
    changes={
        "weight": {"name": "conv_weight"},
        "bias": {"name": "conv_bias"},
        "activation": {"name": "conv_activation", "default": "silu", "nullable": True},
        "history": {"name": "conv_history"},
    },
)
CONV_WINDOWS = written(
    "intermediate_conv_windows",
    "`[rows, steps, channels, conv_history]`; goes with `intermediate_states_buffer`.",
    None,
)
_OUT = out("Shaped like `x`, and may be `x`.")
_ALLOCATE = 'empty_like("x", x, same_order=True)'

UPDATE = Operation(
    "causal_conv1d_update",
    "conv_update::Op",
    "conv",
    "One step of the convolution, or up to 16 draft tokens per sequence.\n\n" + WINDOW_RULES,
    [
        tensor(
            "x",
            "`[batch, channels]`, `[batch, channels, T]`, or with `cu_seqlens` "
            "`[tokens, channels]`.",
        ),
        written("conv_state", "`[slots, channels, columns]`, updated in place."),
        Nested("filter", CONV_FILTER),
        _OUT,
        Nested(
            "step",
            STEP_OPTIONS,
            "A table of slots is read at column 0.",
            {
                "num_accepted_tokens": {
                    "doc": "`[batch]`; the window starts at column `count - 1`. The state then "
                    "keeps every new token, and needs `T - 1` more columns."
                },
                "intermediate_states_buffer": {
                    "doc": "`[rows, steps, channels, history]`; receives the window after each "
                    "token."
                },
            },
        ),
        algorithm("simple", since=2),
    ],
    positional="x conv_state weight bias",
    allocate=_ALLOCATE,
)

PREFILL = Operation(
    "causal_conv1d_prefill",
    "conv_prefill::Op",
    "conv",
    "The convolution of `causal_conv1d_update` over sequences of any length.",
    [
        tensor(
            "x",
            "`[tokens, channels]`, or without `query_start_loc` also "
            "`[sequences, length, channels]`.",
        ),
        Nested("filter", CONV_FILTER),
        Nested("prefill", PREFILL_OPTIONS, "A state is `[channels, columns]`."),
        _OUT,
        WORKSPACE,
        Argument(
            "algorithm",
            TEXT,
            '"auto", or "tiled" on a GPU and "simple" on the CPU.',
            "auto",
            since=2,
        ),
    ],
    positional="x weight bias",
    allocate=_ALLOCATE,
)

FAMILY = Family(
    "conv",
    "The short causal convolution. docs/causal_conv1d.md gives the maths, shapes and limits.",
    [CONV_FILTER],
    [UPDATE, PREFILL],
)
