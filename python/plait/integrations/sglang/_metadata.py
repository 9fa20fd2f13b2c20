"""SGLang's descriptions of trees and checkpoints, as plait's. None waits for the GPU."""

from typing import Any

import torch


def parents(first_child: torch.Tensor, next_sibling: torch.Tensor) -> torch.Tensor:
    """Each token's parent, from ``[batch, T]`` links in which -1 means none. A root gets 0."""
    batch, tokens = first_child.shape
    own = torch.arange(tokens + 1, device=first_child.device).expand(batch, -1)

    def reversed_links(links: torch.Tensor, default: torch.Tensor) -> torch.Tensor:
        return default.scatter(1, links.long() % (tokens + 1), own)  # -1 hits a spare column.

    eldest = reversed_links(next_sibling, own)
    for _ in range(tokens.bit_length()):  # Each round doubles how far back the links reach.
        eldest = eldest.gather(1, eldest)
    return reversed_links(first_child, torch.zeros_like(own)).gather(1, eldest)[:, :tokens]


def paths(parent: torch.Tensor, last: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """How many tokens lead from each tree's root to its `last`, and a row that starts with them."""
    ancestors = last.long()[:, None]
    while ancestors.shape[1] < parent.shape[1]:  # Each round doubles them. A root repeats itself.
        ancestors = torch.cat([ancestors, parent.gather(1, ancestors)], 1)
        parent = parent.gather(1, parent)
    on_path = torch.zeros_like(parent).scatter_(1, ancestors[:, : parent.shape[1]], 1)
    return on_path.sum(1), on_path.argsort(dim=1, descending=True, stable=True)


def checkpoints(metadata: Any) -> dict[str, torch.Tensor]:
    """A prefill's options for the states that the radix cache tracks."""
    if not metadata.has_mamba_track_mask:
        return {}
    rows, starts = metadata.mamba_track_mask_indices, metadata.query_start_loc[:-1].long()
    # SGLang names the tokens of each tracked window, and the state goes with the last of them.
    ends = starts.index_copy(0, rows, metadata.track_conv_indices[:, -1].long() + 1)
    slots = torch.full_like(starts, -1).index_copy(
        0, rows, metadata.conv_states_mask_indices.long()
    )
    return {"checkpoint_offsets": ends - starts, "checkpoint_indices": slots}
