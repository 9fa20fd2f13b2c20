import dataclasses

from api.declare import (
    FLAG,
    INTEGER,
    LAYER,
    LAYERS,
    POOL,
    REQUIRED,
    TENSORS,
    TEXT,
    Argument,
    Constructor,
    Family,
    Group,
    Nested,
    Operation,
    indices,
    tensor,
)
from api.operations import delta_rule, mamba, sequences
from api.operations.common import WORKSPACE, algorithm, enable_pdl, out
from api.operations.norm import OUTPUT_NORM

_OPTIONS = Group(
    "LayerOptions",
    "What every layer has.",
    [
        tensor("conv_weight", "`[channels, width]` or `[channels, 1, width]`, oldest input first."),
        tensor("conv_bias", "`[channels]`.", None),
        Argument("conv_activation", TEXT, '"silu", or none.', "silu", nullable=True),
        tensor(
            "norm_weight",
            "`[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is no "
            "norm.",
            None,
        ),
        dataclasses.replace(OUTPUT_NORM.members[1], name="norm_eps"),
        Argument(
            "gate_activation",
            TEXT,
            '"silu", "sigmoid", or none for a layer that leaves the gate to its caller.',
            "silu",
            nullable=True,
        ),
        Argument(
            "norm_before_gate",
            FLAG,
            "Whether the norm comes before the gate. By default it does in the delta rule only.",
            None,
        ),
        Argument(
            "dtype",
            TEXT,
            'Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of '
            "`conv_weight`.",
            None,
        ),
    ],
)

MAMBA2 = Constructor(
    "mamba2_layer",
    LAYER,
    """A Mamba-2 layer. Its projection holds z, x, B, C and dt, and its channels are x, B and C.

    It keeps views of the weights, and so sees what is later written into them.
    """,
    [
        Nested("options", _OPTIONS),
        mamba.A,
        Argument("head_dim", INTEGER, "The channels of x in a head."),
        Argument("dstate", INTEGER, "The channels of B in a group. The groups follow from that."),
        mamba.D,
        mamba.DT_BIAS,
        Argument("dt_softplus", FLAG, "Whether dt goes through a softplus.", True),
        mamba.DT_LIMIT,
        mamba.NORM_GROUP_SIZE,
    ],
    positional="conv_weight A",
)


def _delta_rule_layer(name: str, doc: str, dt_bias: str, last: Argument) -> Constructor:
    members: list[Argument | Nested] = [
        Nested("options", _OPTIONS),
        tensor("A_log", "`[heads]`."),
        Argument("key_dim", INTEGER, "The channels of k in a key head. The key heads follow."),
        Argument("value_dim", INTEGER, "The channels of v in a head."),
        tensor("dt_bias", dt_bias, None),
        delta_rule.BETA_SCALE,
        delta_rule.SCALE,
        dataclasses.replace(delta_rule.L2_NORM, default=True),
        last,
    ]
    doc += """ Its projection holds q, k, v and, if it has room, z. Its channels are q, k and v.

    The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
    and so sees what is later written into them.
    """
    return Constructor(name, LAYER, doc, members, positional="conv_weight A_log")


GATED_DELTA_NET = _delta_rule_layer(
    "gated_delta_net_layer", "A Gated DeltaNet layer.", "`[heads]`.", delta_rule.INTERLEAVED
)
KDA = _delta_rule_layer(
    "kda_layer",
    "A KDA layer, with a decay for each key channel.",
    "`[heads * key_dim]`, `[heads, key_dim]` or `[heads]`.",
    delta_rule.LOWER_BOUND,
)


def _memory(name: str, doc: str) -> Argument:
    return Argument(name, TENSORS, doc, (), written=True)


POOL_OF_LAYERS = Constructor(
    "pool",
    POOL,
    """The slots of any number of layers that have one kind and one size.

    Give either `slots`, and it allocates empty ones, or an engine's memory: a tensor for each layer
    in each list that the format has, all with the same strides. A slot of that memory must be
    cleared, copied into, or prefilled without an initial state before anything else. A pool of 0
    slots tells the shapes and dtypes, and the bytes that a slot needs.
    """,
    [
        Argument("layers", LAYERS, "Those whose slots it holds."),
        Argument("slots", INTEGER, "How many to allocate.", None),
        Argument(
            "state_format",
            TEXT,
            '"float32", "bfloat16", "float16", "int16", "int8" or "byte_planes". By default the '
            'dtype of `states`, or "float32".',
            None,
        ),
        Argument("max_tokens", INTEGER, "The most that a sequence has in a step, up to 16.", 1),
        Argument(
            "log_length",
            INTEGER,
            "The tokens that a slot logs before its state is written, from `max_tokens` to 16. "
            "With 0 there is no log: slots are always settled, and drafts cannot be rejected.",
            16,
        ),
        _memory("states", "Each `[slots, heads, head_dim, dstate]`; byte planes double the rows."),
        _memory("conv_states", "Each `[slots, channels, columns]`."),
        _memory("logs", "Each uint8 `[slots, bytes]`, aligned to 16 bytes."),
        _memory("state_scales", "Each `[slots, heads, scales]`, for the integer formats."),
        Argument(
            "conv_history",
            INTEGER,
            "Without a log, how many of a convolution state's first columns are past inputs. By "
            "default one fewer than the width.",
            None,
        ),
        sequences.pad_slot_id("Every call skips this slot, like any outside the pool."),
        *sequences.RANDOM_ROUNDING,
    ],
    positional="layers slots",
)

_LAYER = Argument("layer", LAYER, "")
_POOL = Argument("pool", POOL, "One that holds this layer's slots.")
_INPUTS = Group(
    "LayerInputs",
    "The outputs of a layer's input projections, as they come, all in the layer's dtype.",
    [
        tensor("projection", "`[..., width]`."),
        tensor("z", "`[..., heads * head_dim]`, if the gate is not in the projection.", None),
        tensor("ba", "For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.", None),
        tensor("b", "Otherwise for the delta rule, `[..., heads]`.", None),
        tensor("a", "Likewise; for KDA, `[..., heads * key_dim]`.", None),
    ],
)
_SLOTS = indices(
    "state_batch_indices",
    "`[batch]`; each sequence's slot. By default sequence i has slot i. A pad outputs zeros.",
    None,
)
_OUT = out("`[..., heads * head_dim]`.")
_ALLOCATE = "self._empty_output(projection)"

STEP = Operation(
    "layer_step",
    "pool::step::Op",
    "pool",
    """One token of each sequence, or its drafts: the convolution, recurrence, gate and norm.

    `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. The slot keeps the last token
    and its ancestors, so in a chain all, unless the pool is then told which to accept.
    """,
    [
        _LAYER,
        _POOL,
        Nested("inputs", _INPUTS),
        _SLOTS,
        indices(
            "cu_seqlens",
            "`[batch + 1]` offsets of packed sequences. Rows past `max_tokens` of one are zero.",
            None,
        ),
        sequences.PARENTS,
        _OUT,
        algorithm("cluster", "split"),
        enable_pdl(),
        Argument(
            "early_state_load",
            FLAG,
            "With `enable_pdl`, reads the indices, the weights and the slots before that kernel "
            "ends. No kernel that may still be running may write those.",
            False,
        ),
    ],
    positional="pool projection state_batch_indices",
    allocate=_ALLOCATE,
)

PREFILL = Operation(
    "layer_prefill",
    "pool::prefill::Op",
    "pool",
    """The same for packed sequences of any length. It leaves their slots settled.

    `...` is `tokens`. A checkpoint is a whole slot, from which a request can go on.
    """,
    [
        _LAYER,
        Argument(
            "pool",
            POOL,
            "One that holds this layer's slots. Without, sequences start from zero and nothing "
            "is kept.",
            None,
        ),
        Nested("inputs", _INPUTS),
        _SLOTS,
        sequences.QUERY_START_LOC,
        sequences.max_query_len(),
        sequences.HAS_INITIAL_STATE,
        *sequences.CHECKPOINTS,
        _OUT,
        WORKSPACE,
        algorithm("wgmma", "mma", "sequential"),
        enable_pdl(),
    ],
    positional="pool projection state_batch_indices",
    allocate=_ALLOCATE,
    python_defaults={"pool": REQUIRED},
)


def _verb(name: str, doc: str, *members: Argument, positional: str = "") -> Operation:
    return Operation(
        f"pool_{name}",
        f"pool::{name}::Op",
        "pool",
        doc,
        [
            Argument("pool", POOL, ""),
            indices("state_batch_indices", "`[requests]` slots."),
            *members,
            algorithm("simple"),
            enable_pdl(),
        ],
        positional=f"state_batch_indices {positional}",
        computes=False,
    )


VERBS = [
    _verb(
        "accept",
        """Keeps some of the drafts of those slots' last step, and drops the rest.

    A slot has drafts from a step until it is next accepted, stepped, prefilled, settled or cleared.
    One that has none stays as it is.
    """,
        indices(
            "num_accepted_tokens", "`[requests]`; each is clamped to between 1 and the drafts."
        ),
        sequences.ACCEPTED_PATH,
        positional="num_accepted_tokens",
    ),
    _verb(
        "copy",
        "Makes other slots the same as those, with their drafts. Several may copy one slot.",
        indices("dst_state_batch_indices", "`[requests]` slots, none of which another one reads."),
        positional="dst_state_batch_indices",
    ),
    _verb("clear", "Makes those slots what they are before a request's first token."),
    _verb(
        "settle",
        """Makes the states and convolution states of those slots ordinary, and empties their logs.

    With `into`, it leaves those slots as they are, and puts the result in another pool's, which
    may have another format.
    """,
        Argument("into", POOL, "A pool with as many layers, of the same kind and size.", None),
        indices(
            "dst_state_batch_indices",
            "`[requests]` slots of `into`. By default request i has slot i.",
            None,
        ),
    ),
]

FAMILY = Family(
    "layers",
    "Layers, and the pools that hold their slots. docs/layers.md gives the rules.",
    [_OPTIONS, _INPUTS],
    [STEP, PREFILL, *VERBS],
    includes=["handles"],
    constructors=[MAMBA2, GATED_DELTA_NET, KDA, POOL_OF_LAYERS],
)
