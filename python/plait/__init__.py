"""GPU and CPU kernels that serve hybrid language models."""

from plait import compat
from plait._attention import append_kv, paged_attention
from plait._conv import causal_conv1d_prefill, causal_conv1d_update
from plait._delta_rule import (
    gated_delta_rule_layer_step,
    gated_delta_rule_prefill,
    gated_delta_rule_update,
)
from plait._layers import GatedDeltaNetLayer, KdaLayer, Layer, Mamba2Layer, Pool
from plait._log_shape import log_shape
from plait._mamba import mamba2_layer_step, selective_state_update, ssd_prefill
from plait._norm import gated_rms_norm
from plait._plan import Plan, explain, is_batch_invariant, precompile, set_batch_invariant
from plait._sparse import select_runs, sparse_attention
from plait._states import copy_states, flush, reset_states

__all__ = [
    "GatedDeltaNetLayer",
    "KdaLayer",
    "Layer",
    "Mamba2Layer",
    "Plan",
    "Pool",
    "append_kv",
    "causal_conv1d_prefill",
    "causal_conv1d_update",
    "compat",
    "copy_states",
    "explain",
    "flush",
    "gated_delta_rule_layer_step",
    "gated_delta_rule_prefill",
    "gated_delta_rule_update",
    "gated_rms_norm",
    "is_batch_invariant",
    "log_shape",
    "mamba2_layer_step",
    "paged_attention",
    "precompile",
    "reset_states",
    "select_runs",
    "selective_state_update",
    "set_batch_invariant",
    "sparse_attention",
    "ssd_prefill",
]
__version__ = "0.1.0"
