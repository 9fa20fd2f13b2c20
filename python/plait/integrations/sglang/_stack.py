"""One rank's recurrent layers, and plait's pool over SGLang's slots."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_exec, get_spec, max_speculative_num_draft_tokens

import plait
from plait.integrations._engine import Announcer, has_pdl, name_of
from plait.integrations.sglang._layers import layer_of, recurrent_modules
from plait.integrations.sglang._memory import (
    reason_for_no_layers,
    reason_for_no_log,
    side_states_of,
)
from plait.integrations.sglang._metadata import checkpoints, parents, paths
from plait.integrations.sglang._options import pool_options

_logger = logging.getLogger("sglang.plait")


def _pool_over(state_pool: Any, layers: list[plait.Layer]) -> plait.Pool:
    states, sides = state_pool.mamba_cache.temporal, side_states_of(state_pool)
    state_format = sides.state_format if sides else name_of(states.dtype)
    if state_format == "byte_planes":
        states = states.view(torch.int8).view(*states.shape[:3], -1, states.shape[-1])
    config, rounds = get_exec().mamba, 0
    if config.enable_mamba_cache_stochastic_rounding and isinstance(layers[0], plait.Mamba2Layer):
        rounds = config.mamba_cache_philox_rounds or 10  # Its 0 means the default.
    options = pool_options(state_format, rounds, states.device)
    if sides:
        options |= {name: tensor.unbind(1) for name, tensor in sides.tensors.items()}
    options |= {"max_tokens": sides.max_tokens} if sides else {"log_length": 0}
    windows = state_pool.mamba_cache.conv[0]
    if isinstance(layers[0], plait.KdaLayer):
        windows = windows.mT
    return plait.Pool(layers, states=states.unbind(), conv_states=windows.unbind(), **options)


class Stack:
    """Methods take a layer by its id in the model, and write `out`. None waits for the GPU."""

    def __init__(self, state_pool: Any, layers: dict[int, plait.Layer]) -> None:
        self.layers, self.pool = layers, _pool_over(state_pool, [*layers.values()])
        self.first, self.last = min(layers), max(layers)
        self.announcer = Announcer(_logger)
        states, sides = self.pool.states[0], side_states_of(state_pool)
        self.has_log, self.pdl = sides is not None, has_pdl(states.device)
        #: Each slot's last tree, which a pipeline accepts only after other batches have run. The
        #: spare row takes those of the padding.
        self.trees: torch.Tensor | None = None
        if sides and (get_spec().speculative_eagle_topk or 1) > 1:
            self.trees = states.new_zeros(len(states) + 1, sides.max_tokens, dtype=torch.long)

    def prefill(
        self,
        layer_id: int,
        m: Any,
        lengths: list[int] | None,
        resumed: Callable[[], torch.Tensor],
        projection: torch.Tensor,
        **tensors: torch.Tensor,
    ) -> None:
        # Kept on the metadata, which lasts for one prefill, so that only its first layer pays.
        if not hasattr(m, "plait_options"):
            sequences = len(m.query_start_loc) - 1
            m.plait_options = checkpoints(m) | {
                "query_start_loc": m.query_start_loc,
                "state_batch_indices": m.mamba_cache_indices[:sequences],
                "has_initial_state": resumed()[:sequences],
                "max_query_len": max(lengths or [0]) or None,
            }
        work = "prefill with checkpoints" if m.has_mamba_track_mask else "prefill"
        layer = self.layers[layer_id]
        self.announcer.run(work, layer.prefill, self.pool, projection, **tensors, **m.plait_options)

    def decode(
        self, layer_id: int, slots: torch.Tensor, projection: torch.Tensor, **tensors: torch.Tensor
    ) -> None:
        step = self.layers[layer_id].step
        self.announcer.run(
            "decode", step, self.pool, projection, slots, **tensors, enable_pdl=self.pdl
        )

    def track(self, slots: torch.Tensor, mask: torch.Tensor, destinations: torch.Tensor) -> None:
        """Copies slots for the radix cache, once every layer has decoded."""
        self.pool.copy(slots, destinations.where(mask, -1))

    def verify(
        self, layer_id: int, m: Any, slots: torch.Tensor, tokens: int, **tensors: torch.Tensor
    ) -> None:
        tree = m.retrieve_parent_token
        if tree is not None:
            tree = tree[: len(slots)]
            # On each run, since a graph's metadata is made before its tree exists.
            if layer_id == self.first and self.trees is not None:
                links = m.retrieve_next_token[: len(slots)], m.retrieve_next_sibling[: len(slots)]
                self.trees[slots, : tree.shape[1]] = found = parents(*links)
                tree.copy_(found)
        self.announcer.run(
            "drafts" if tree is None else "draft trees", self.layers[layer_id].step, self.pool,
            **{name: tensor.unflatten(0, (-1, tokens)) for name, tensor in tensors.items()},
            state_batch_indices=slots, retrieve_parent_token=tree, enable_pdl=self.pdl,
        )  # fmt: skip

    def verify_ragged(self, layer_id: int, m: Any, **tensors: torch.Tensor) -> None:
        """Chains, packed. Rows that are no request's go on through the model as zeros."""
        tensors["out"].zero_()
        self.announcer.run(
            "ragged drafts", self.layers[layer_id].step, self.pool, **tensors,
            state_batch_indices=m.mamba_cache_indices[: len(m.query_start_loc) - 1],
            cu_seqlens=m.query_start_loc,
        )  # fmt: skip

    def accept(
        self,
        slots: torch.Tensor,
        last_tokens: torch.Tensor,
        tracked: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> None:
        """`tracked` has the radix cache's slots, and the last token for each, or -1 for no copy."""
        sources = slots
        if tracked is not None:
            destinations = tracked[0].where(tracked[1] >= 0, -1)
            self.pool.copy(slots, destinations)  # With the drafts, of which it keeps fewer.
            sources, slots = slots.repeat(2), torch.cat([slots, destinations])
            last_tokens = torch.cat([last_tokens, tracked[1]])
        if self.trees is None:
            self.pool.accept(slots, last_tokens + 1)
        else:
            counts, tokens = paths(self.trees[sources], last_tokens.clamp(min=0))
            self.pool.accept(slots, counts, accepted_token_indices=tokens)


def stack_of(backend: Any, runner: Any) -> Stack | None:
    """None if the layers stay SGLang's. All of a runner's back ends get the same."""
    model, state_pool = runner.model, backend.state_pool
    if not (modules := recurrent_modules(model, runner.model_config)):
        return None
    if runner.is_draft_worker:
        _logger.warning("plait takes no layer of a draft model: they stay SGLang's.")
        return None
    ids = sorted(backend.state_layer_indices, key=backend.state_layer_indices.get)
    if reason := reason_for_no_layers(runner.model_config, len(modules), len(ids)):
        _logger.warning("plait takes no layer of a model with %s: they stay SGLang's.", reason)
        return None
    if not hasattr(state_pool, "plait_stack"):
        layers = (layer_of(module, runner.model_config, runner.dtype) for module in modules)
        state_pool.plait_stack = Stack(state_pool, dict(zip(ids, layers, strict=True)))
        _say_how(state_pool, runner)
    stack: Stack = state_pool.plait_stack
    return stack


def _say_how(state_pool: Any, runner: Any) -> None:
    if sides := side_states_of(state_pool):
        _logger.info(
            "plait defers its writes. A slot has %s states and takes %.1f MiB, with any drafts.",
            sides.state_format, state_pool.plait_stack.pool.slot_bytes / 2**20,
        )  # fmt: skip
        return
    layer_ids = mambaish_config(runner.model_config).mamba2_cache_params.layers
    _logger.warning(
        "plait has no log with %s, so each step writes its state%s.",
        reason_for_no_log(runner.model_config, layer_ids, runner.pp_group.world_size),
        ", and SGLang's kernels verify the drafts" if max_speculative_num_draft_tokens() else "",
    )
