from api.declare import (
    FLAG,
    INTEGER,
    NUMBER,
    TEXT,
    Argument,
    Family,
    Group,
    Nested,
    Operation,
    tensor,
)
from api.operations.common import algorithm, enable_pdl, out

OUTPUT_NORM = Group(
    "OutputNorm",
    "The gate and norm that end a fused layer step.",
    [
        tensor("weight", "Without it, there is no norm.", None),
        Argument("eps", NUMBER, "Added to the norm's mean.", 1e-6),
        Argument("gate_activation", TEXT, '"silu" or "sigmoid".', "silu"),
        Argument(
            "before_gate",
            FLAG,
            "Whether the norm comes before the gate. By default as in the family's models.",
            None,
        ),
    ],
)


def layer_norm(weight: str, before_gate: bool) -> Nested:
    changes = {
        "weight": {"name": "norm_weight", "doc": f"{weight} Without it, there is no norm."},
        "eps": {"name": "norm_eps"},
        "before_gate": {"name": "norm_before_gate", "default": before_gate},
    }
    return Nested("norm", OUTPUT_NORM, changes=changes)  # type: ignore[arg-type]


GATED_RMS_NORM = Operation(
    "gated_rms_norm",
    "norm::Op",
    "norm",
    """RMSNorm of each group of channels, gated by `z` before or after.

    With `g = activation(z)`, in fp32:

        y = weight * (x * g) / sqrt(mean((x * g) ** 2) + eps)  # Mamba-2
        y = weight * g * x / sqrt(mean(x ** 2) + eps)          # norm_before_gate: the delta rule
    """,
    [
        tensor(
            "x", "`[tokens, width]`, or with two leading axes, such as `[tokens, heads, head_dim]`."
        ),
        tensor("weight", "`[width]`. By default ones.", None),
        tensor("z", "Shaped like `x`. By default there is no gate.", None),
        Argument(
            "group_size", INTEGER, "The channels that share a mean. By default the width.", None
        ),
        Argument("eps", NUMBER, "Added to the mean.", 1e-6),
        Argument("activation", TEXT, '"silu" or "sigmoid".', "silu"),
        Argument("norm_before_gate", FLAG, "Whether the norm comes before the gate.", False),
        out("Shaped like `x`, and may be `x` or `z`."),
        enable_pdl(),
        algorithm("simple", since=2),
    ],
    positional="x weight z",
    allocate='empty_like("x", x)',
)

FAMILY = Family(
    "norm",
    "Normalisation. docs/gated_rms_norm.md gives the maths, shapes and limits.",
    [OUTPUT_NORM],
    [GATED_RMS_NORM],
)
