from api.declare import (
    INTEGER,
    REQUIRED,
    TENSORS,
    Argument,
    Family,
    Operation,
    indices,
    written,
)
from api.operations.common import algorithm, enable_pdl
from api.operations.sequences import ACCEPTED_PATH, RANDOM_ROUNDING, STATE_SCALE, pad_slot_id

_PAD_SLOT_ID = pad_slot_id("This slot is skipped, like any outside a pool.")
_LAUNCH = [algorithm("simple", since=2), enable_pdl(since=2)]

RESET = Operation(
    "reset_states",
    "reset::Op",
    "states",
    "Zeroes the pools' slots of each request that has no initial state, in one launch.",
    [
        written("ssm_states", "`[slots, ...]`, of any dtype and strides.", None),
        written("conv_states", "Likewise. One of the two may be absent.", None),
        indices("state_indices", "`[requests]` slots, int32 or int64."),
        indices(
            "has_initial_states", "`[requests]` flags; a request whose flag is set keeps its slots."
        ),
        _PAD_SLOT_ID,
        written("log", "That of `ssm_states`. Those slots' logs are emptied.", None),
        STATE_SCALE,
        *_LAUNCH,
    ],
    positional="ssm_states conv_states state_indices has_initial_states",
    python_defaults={"ssm_states": REQUIRED, "conv_states": REQUIRED},
    computes=False,
)

COPY = Operation(
    "copy_states",
    "copy::Op",
    "states",
    """Copies each request's source slot to its destination in up to 12 pools, in one launch.

    A destination keeps its old log unless that is in `logs`. With `sources`, empty it with
    `reset_states` first. A copy with `num_accepted_tokens` spends the count, so the destination's
    next step takes 1.
    """,
    [
        Argument("pools", TENSORS, "Each `[slots, ...]`, of any dtype and strides.", (), True),
        indices("src_indices", "`[requests]` or `[requests, columns]` slots."),
        indices(
            "dst_indices", "`[requests]` slots. None may be a slot that another request reads."
        ),
        Argument(
            "conv_pools",
            TENSORS,
            "Each `[slots, ..., window]`. They read column 0 of `src_indices`.",
            (),
            written=True,
        ),
        Argument("sources", TENSORS, "For each of `pools`, another pool to read instead.", ()),
        Argument("logs", TENSORS, "Those of `pools`. Each counts as two.", (), written=True),
        indices(
            "num_accepted_tokens",
            "`[requests]`. `pools` read column `count - 1`, and `conv_pools` drop the first "
            "`count - 1` steps of the window. `logs` keep that many drafts.",
            None,
        ),
        ACCEPTED_PATH,
        Argument(
            "conv_history",
            INTEGER,
            "With those and `conv_pools`, the number of past inputs in a window.",
            None,
        ),
        _PAD_SLOT_ID,
        *_LAUNCH,
    ],
    positional="pools src_indices dst_indices",
    python_defaults={"pools": REQUIRED},
    computes=False,
)

FLUSH = Operation(
    "flush",
    "flush_log::Op",
    "states",
    """Folds those slots' logs into their states, which are then ordinary, and empties the logs.

    It moves no convolution window. After drafts, give the next step the same count; or before a
    prefill, `copy_states` each slot of `conv_pools` onto itself with that count. For one call over
    many layers, stack them as more heads and groups, or as more slots.
    """,
    [
        written("state", "`[slots, heads, head_dim, dstate]`."),
        written("log", "That of `state`."),
        indices("state_batch_indices", "`[requests]` slots."),
        _PAD_SLOT_ID,
        indices("num_accepted_tokens", "`[requests]`, as for the slots' next step.", None),
        ACCEPTED_PATH,
        STATE_SCALE,
        *RANDOM_ROUNDING,
        *_LAUNCH,
    ],
    positional="state log state_batch_indices",
    computes=False,
)

FAMILY = Family(
    "states",
    "Upkeep of state pools. docs/states.md gives the details.",
    operations=[RESET, COPY, FLUSH],
    includes=["log_shape"],
)
