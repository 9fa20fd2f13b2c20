"""Spares vLLM's scheduler from asking for blocks that a decoding request already has.

In every step it asks each KV cache group about each request, and a hybrid has a group for every few
recurrent layers. At large batches that can take longer than the GPU does. Past a prompt, the
answers change only at a block's boundary.
"""

import functools
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

_vllms_allocate_slots = KVCacheManager.allocate_slots


def _processed_tokens(request: Any) -> int:
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def _settled_positions(caches: Any, request: Any, reach: int) -> range:
    """Within which nothing more is allocated, freed or cached, after a call up to `reach`."""
    managers, processed = caches.coordinator.single_type_managers, _processed_tokens(request)
    # Other kinds, such as sliding windows, also act between boundaries.
    if {type(each) for each in managers} - {FullAttentionManager} != {MambaManager}:
        return range(0)
    if processed <= request.num_prompt_tokens or processed + 1 < request.num_tokens:
        return range(0)
    # The block before is freed a token after its end, and hashed with some that follow it.
    oldest = processed - 2 - caches.block_pool.num_hash_lookahead_tokens
    boundary = min((oldest // each.block_size + 1) * each.block_size for each in managers)
    return range(processed, boundary if reach < boundary else 0)


@functools.wraps(_vllms_allocate_slots)
def _allocate_slots(
    caches: Any, request: Any, num_new_tokens: int, *args: Any, **options: Any
) -> Any:
    settled = getattr(request, "plait_settled_positions", ())
    request.plait_settled_positions = ()
    # Only the call for a running request has this form.
    if args or len(options) != 1 or "num_lookahead_tokens" not in options:
        return _vllms_allocate_slots(caches, request, num_new_tokens, *args, **options)
    reach = request.num_computed_tokens + num_new_tokens + options["num_lookahead_tokens"]
    if reach in settled and _processed_tokens(request) in settled:
        request.plait_settled_positions = settled
        return caches.empty_kv_cache_blocks
    blocks = _vllms_allocate_slots(caches, request, num_new_tokens, **options)
    if blocks is caches.empty_kv_cache_blocks:
        request.plait_settled_positions = _settled_positions(caches, request, reach)
    return blocks


def hook_allocation() -> None:
    KVCacheManager.allocate_slots = _allocate_slots
