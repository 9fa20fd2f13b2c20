from api.declare import FLAG, INTEGER, Argument, Family, Group, indices, tensor, written
from api.operations.common import enable_pdl

ACCEPTED_PATH = indices(
    "accepted_token_indices", "`[batch, T]`; after a tree, which tokens were accepted.", None
)
PARENTS = indices(
    "retrieve_parent_token",
    "`[batch, T]`; the earlier token whose state each token continues.",
    None,
)
STATE_SCALE = written(
    "state_scale",
    "`[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state.",
    None,
)
RANDOM_ROUNDING = [
    indices(
        "rand_seed",
        "One int64. With it, states are rounded at random, so that errors do not add up.",
        None,
    ),
    Argument("philox_rounds", INTEGER, "Of the generator for that.", 10),
]
QUERY_START_LOC = indices(
    "query_start_loc", "`[sequences + 1]` offsets. By default all tokens are one sequence.", None
)
HAS_INITIAL_STATE = indices(
    "has_initial_state",
    "`[sequences]` flags. A sequence without one starts from zero, and its slot is not read.",
    None,
)
CHECKPOINTS = [
    indices(
        "checkpoint_offsets",
        "`[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's "
        "tokens is kept; 0 means none, and more than it has means all.",
        None,
    ),
    indices("checkpoint_indices", "Shaped like `checkpoint_offsets`; the slot for each.", None),
]
WINDOW_RULES = """\
    With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
    Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
    `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
    without a count, move the window with `copy_states`. A `Pool` has none of these rules.
    """


def max_query_len(since: int = 1) -> Argument:
    doc = (
        "With `query_start_loc`, the most tokens that a sequence has. It only decides whether long "
        "ones are cut along time, so a wrong value costs speed alone."
    )
    return Argument("max_query_len", INTEGER, doc, None, since=since)


def pad_slot_id(doc: str) -> Argument:
    return Argument("pad_slot_id", INTEGER, doc, -1)


_PAD_SLOT_ID = pad_slot_id(
    "A sequence that reads this slot, or one outside the pool, changes no state and outputs "
    "zeros. Such a destination is skipped."
)

STEP_OPTIONS = Group(
    "StepOptions",
    "For every decode step.",
    [
        indices(
            "state_batch_indices",
            "The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default "
            "sequence i reads slot i.",
            None,
        ),
        indices(
            "dst_state_batch_indices",
            "`[batch]` slots for the final states, or `[batch, columns]` slots for the state "
            "after each token. By default the final state replaces the one read.",
            None,
        ),
        _PAD_SLOT_ID,
        Argument("disable_state_update", FLAG, "Writes no slot.", False),
        indices("cu_seqlens", "`[batch + 1]` offsets of packed sequences.", None),
        indices(
            "num_accepted_tokens",
            "`[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps "
            "that many of the last step's tokens, even if this step has none.",
            None,
        ),
        ACCEPTED_PATH,
        written(
            "intermediate_states_buffer",
            "`[rows, steps]`, then one state's axes; receives the state after each token.",
            None,
        ),
        indices(
            "intermediate_state_indices",
            "`[batch]` rows of that buffer. By default, the slots read.",
            None,
        ),
        Argument(
            "cache_steps", INTEGER, "The most tokens that a sequence has, or 0 if not known.", 0
        ),
        PARENTS,
        enable_pdl(),
        Argument(
            "early_state_load",
            FLAG,
            "With `enable_pdl`, reads the slots and states before that kernel ends. No kernel "
            "that may still be running may write those, the log, the scales or what says which "
            "tokens were accepted.",
            False,
        ),
    ],
)

STATE_STORAGE = Group(
    "StateStorage",
    "How a recurrent step keeps its states. docs/deferred_writes.md and docs/small_states.md "
    "give the rules.",
    [
        written(
            "log",
            "`[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and "
            "`state` is written only when it is full. Calls that are not given it cannot know: "
            "`flush` before one reads the slot, and `reset_states` with it before one replaces it.",
            None,
        ),
        STATE_SCALE,
        written("intermediate_state_scales", "The same for `intermediate_states_buffer`.", None),
        *RANDOM_ROUNDING,
    ],
)

PREFILL_OPTIONS = Group(
    "PrefillOptions",
    "For every prefill. With indices, the state tensors are pools; without, sequence i has row i "
    "of each.",
    [
        QUERY_START_LOC,
        tensor(
            "initial_states",
            "`[sequences or slots]`, then one state's axes. By default zero.",
            None,
        ),
        HAS_INITIAL_STATE,
        written(
            "final_states",
            "Shaped like `initial_states`, and may be it. If its steps have a log, empty that "
            "first: with `flush`, or for a new request with `reset_states`.",
            None,
        ),
        indices(
            "state_batch_indices",
            "`[sequences]` slots of both. By default sequence i has row i.",
            None,
        ),
        indices(
            "dst_state_batch_indices",
            "`[sequences]` slots of `final_states`, if they differ.",
            None,
        ),
        _PAD_SLOT_ID,
        *CHECKPOINTS,
        written("checkpoint_states", "The pool of those slots. By default `final_states`.", None),
        enable_pdl(since=2),
    ],
)

FAMILY = Family(
    "sequences",
    "Which tokens and slots a call's sequences have. docs/sequences.md gives the rules.",
    [STEP_OPTIONS, STATE_STORAGE, PREFILL_OPTIONS],
)
