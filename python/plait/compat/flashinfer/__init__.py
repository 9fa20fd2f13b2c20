"""FlashInfer 0.7's signatures."""

from plait.compat.flashinfer._delta_rule import (
    gated_delta_rule_decode,
    gated_delta_rule_decode_pretranspose,
    gated_delta_rule_mtp,
)
from plait.compat.flashinfer._delta_rule_prefill import chunk_gated_delta_rule
from plait.compat.flashinfer._mamba import selective_state_update
from plait.compat.flashinfer._xqa import xqa

__all__ = [
    "chunk_gated_delta_rule",
    "gated_delta_rule_decode",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
    "selective_state_update",
    "xqa",
]
