"""Tells the pools which drafts vLLM has accepted, with no read by the host."""

from typing import Any

import torch
from vllm.triton_utils import tl, triton

import plait
from plait.integrations.vllm._layout import PAD_SLOT

_LANES = 128


@triton.jit(do_not_specialize=["requests"])  # type: ignore[untyped-decorator]
def _find_slots(
    slots: "tl.tensor",
    counts: "tl.tensor",
    groups: "tl.tensor",
    tables: "tl.tensor",
    table_strides: "tl.tensor",
    rows: "tl.tensor",
    accepted: "tl.tensor",
    computed: "tl.tensor",
    columns: "tl.tensor",
    requests: "tl.tensor",
    BLOCK_SIZE: tl.constexpr,
    PAD: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # A group's `slots` are three runs: each request's own; the block that ends among its accepted
    # tokens; and its own again, where there is such a block. `counts` belong to the first two.
    group = tl.load(groups + tl.program_id(0))
    request = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = request < requests
    row = tl.load(rows + request, mask=inside, other=-1)
    live = row >= 0
    table = tl.load(tables + group).to(tl.pointer_type(tl.int32))
    table += row * tl.load(table_strides + group)
    slots += tl.program_id(0) * 3 * requests + request
    if BLOCK_SIZE == 0:
        tl.store(slots, tl.load(table, mask=live, other=PAD), mask=inside)
    else:
        column = tl.load(columns + row, mask=live, other=0)
        own = tl.load(table + column, mask=live, other=PAD)
        count = tl.maximum(tl.load(accepted + request, mask=live, other=1), 1)
        end = tl.load(computed + row, mask=live, other=0)
        before_boundary = count - end % BLOCK_SIZE
        filled = end // BLOCK_SIZE - 1
        crossed = live & (before_boundary > 0) & (filled >= 0) & (filled != column)
        tl.store(slots, own, mask=inside)
        tl.store(slots + requests, tl.load(table + filled, mask=crossed, other=PAD), mask=inside)
        tl.store(slots + 2 * requests, tl.where(crossed, own, PAD), mask=inside)
        tl.store(counts + request, count, mask=inside)
        tl.store(counts + requests + request, before_boundary, mask=inside)


def _group_pool(members: list[Any]) -> plait.Pool:
    cache = members[0].kv_cache
    if cache.group_pool is None:
        cache.group_pool = members[0].plait_layout.pool_over_pages(
            [each.bound().layer for each in members], [each.kv_cache[0] for each in members]
        )
    return cache.group_pool  # type: ignore[no-any-return]


class Acceptor:
    """`groups` has the layers of each KV cache group, by the index of its block table."""

    def __init__(self, groups: dict[int, list[Any]], tables: Any, device: torch.device) -> None:
        self._members, self._tables = list(groups.values()), tables
        self._groups = torch.tensor(list(groups), dtype=torch.int32, device=device)
        for members in self._members:
            for layer in members:
                layer.plait_accepts = True

    def accept(
        self,
        rows: torch.Tensor,
        accepted: torch.Tensor,
        computed: torch.Tensor | None = None,
        columns: torch.Tensor | None = None,
        block_size: int = 0,
    ) -> None:
        """`rows` are the batch's in the block tables, or -1. The rest is for prefix caching: by
        row, the tokens with the accepted ones, and the column of the block that the step wrote.

        A block that ends among the accepted tokens gets a copy of the slot, and keeps fewer.
        """
        requests = len(rows)
        slots = self._groups.new_empty(len(self._members), 3 * requests)
        counts = self._groups.new_empty(2 * requests) if block_size else accepted
        _find_slots[len(self._members), triton.cdiv(requests, _LANES)](
            slots, counts, self._groups, self._tables.block_table_ptrs,
            self._tables.block_table_strides, rows, accepted, computed, columns, requests,
            block_size, PAD_SLOT, _LANES,
        )  # fmt: skip
        for members, found in zip(self._members, slots, strict=True):
            pool = _group_pool(members)
            if block_size:
                pool.copy(found[2 * requests :], found[requests : 2 * requests])
            pool.accept(found[: len(counts)], counts)
