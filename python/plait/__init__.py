"""GPU and CPU kernels that serve hybrid language models."""

from plait import compat
from plait._attention import append_kv, paged_attention
from plait._mamba import selective_state_update, ssd_prefill
from plait._norm import gated_rms_norm
from plait._plan import Plan, explain, precompile
from plait._states import copy_states, reset_states

__all__ = [
    "Plan",
    "append_kv",
    "compat",
    "copy_states",
    "explain",
    "gated_rms_norm",
    "paged_attention",
    "precompile",
    "reset_states",
    "selective_state_update",
    "ssd_prefill",
]
__version__ = "0.1.0"
