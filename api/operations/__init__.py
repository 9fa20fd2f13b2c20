"""Each operation's arguments: names, types, defaults, which are written, and what they mean."""

from api.operations import (
    attention,
    conv,
    delta_rule,
    layers,
    mamba,
    norm,
    sequences,
    sparse,
    states,
)

FAMILIES = [
    m.FAMILY for m in (sequences, conv, norm, mamba, delta_rule, attention, sparse, states, layers)
]
