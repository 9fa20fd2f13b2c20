"""On a release that plait was not tested with, holds a layer to vLLM's own before it serves."""

import itertools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context

from plait.integrations.vllm._options import logger, release

#: Two requests' tokens in each batch: prompts, a decode beside a resumed prompt, then decodes.
_BATCHES = ((5, 70), (1, 9), (1, 1))
#: Both sides round several times to bf16's 8 bits.
_TOLERANCE = 0.03


def _outputs(layer: Any, config: Any, device: torch.device) -> list[torch.Tensor]:
    from vllm.v1.attention.backend import CommonAttentionMetadata

    spec = layer.get_kv_cache_config(config).spec
    layer.bind_kv_cache(torch.zeros(3, 1, 1, spec.page_size_bytes, dtype=torch.int8, device=device))
    builder = layer.get_attn_backend().get_builder_cls()(spec, [layer.prefix], config, device)
    table = torch.tensor([[1] * 80, [2] * 80], dtype=torch.int32, device=device)
    generator = torch.Generator().manual_seed(0)  # Every rank must have the same inputs.
    totals, outputs = torch.zeros(2, dtype=torch.int32), []
    for lengths in _BATCHES:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        totals = totals + offsets.diff()
        common = CommonAttentionMetadata(
            query_start_loc=offsets.to(device), query_start_loc_cpu=offsets,
            seq_lens=totals.to(device), seq_lens_cpu_upper_bound=totals, num_reqs=2,
            num_actual_tokens=sum(lengths), max_query_len=max(lengths),
            max_seq_len=int(totals.max()), block_table_tensor=table, slot_mapping=None,
            is_prefilling=offsets.diff() > 1,
        )  # fmt: skip
        hidden = torch.randn(sum(lengths), layer.out_proj.output_size, generator=generator)
        metadata = {layer.prefix: builder.build(0, common)}
        with set_forward_context(metadata, config, num_tokens=len(hidden)):
            outputs.append(layer(hidden.to(device, config.model_config.dtype)).float())
    return outputs


def compare_with_vllm(layer: Any, config: Any, device: torch.device) -> None:
    """Raises unless they agree. The layer is left bound to pages that the caller must replace."""
    layout, advice = layer.plait_layout, "Install a release that it knows, or unset PLAIT_VLLM."
    try:
        with torch.inference_mode(), set_current_vllm_config(config):
            layer.use_layout(None)
            theirs = _outputs(layer, config, device)
            layer.use_layout(layout)
            ours = _outputs(layer, config, device)
    except Exception as error:
        raise ValueError(
            f"plait could not compare {layer.prefix} with that of vLLM {release}: {error!r}. "
            f"{advice}"
        ) from error
    for one, other in zip(ours, theirs, strict=True):
        gap, size = (one - other).norm(), other.norm()
        if not gap <= _TOLERANCE * size:
            raise ValueError(
                f"plait's output of {layer.prefix} is {gap / size:.1%} from that of vLLM "
                f"{release}; expected at most {_TOLERANCE:.0%}. {advice}"
            )
    logger.warning(
        "plait was not tested with vLLM %s. It goes on, because its output of %s agrees.",
        release, layer.prefix,
    )  # fmt: skip
