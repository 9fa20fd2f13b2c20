# Written by `python -m api` from api/operations. Edit those, not this.
"""Layers, and the pools that hold their slots."""

from __future__ import annotations

from collections.abc import Sequence

from plait._dispatch import library_for
from plait._handles import LayerHandle, PoolHandle
from plait._native import Tensor, Written
from plait._outputs import new_workspace


class Layer(LayerHandle):
    """The base of Mamba2Layer, GatedDeltaNetLayer, KdaLayer."""

    def step(
        self,
        pool: Pool,
        projection: Tensor,
        state_batch_indices: Tensor | None = None,
        *,
        z: Tensor | None = None,
        ba: Tensor | None = None,
        b: Tensor | None = None,
        a: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        retrieve_parent_token: Tensor | None = None,
        out: Written | None = None,
        algorithm: str = "auto",
        enable_pdl: bool = False,
        early_state_load: bool = False,
    ) -> Tensor:
        """One token of each sequence, or its drafts: the convolution, recurrence, gate and norm.

        `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. The slot keeps the last
        token and its ancestors, so in a chain all, unless the pool is then told which to accept.

        Args:
            pool: One that holds this layer's slots.
            projection: `[..., width]`.
            state_batch_indices: `[batch]`; each sequence's slot. By default sequence i has slot i.
                A pad outputs zeros.
            z: `[..., heads * head_dim]`, if the gate is not in the projection.
            ba: For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.
            b: Otherwise for the delta rule, `[..., heads]`.
            a: Likewise; for KDA, `[..., heads * key_dim]`.
            cu_seqlens: `[batch + 1]` offsets of packed sequences. Rows past `max_tokens` of one are
                zero.
            retrieve_parent_token: `[batch, T]`; the earlier token whose state each token continues.
            out: `[..., heads * head_dim]`. Allocated if absent.
            algorithm: "auto", "cluster" or "split".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).
            early_state_load: With `enable_pdl`, reads the indices, the weights and the slots before
                that kernel ends. No kernel that may still be running may write those.

        Returns:
            `out`.

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        if out is None:
            out = self._empty_output(projection)
        library = library_for(out, projection, z, ba, b, a, self)
        library.layer_step(
            self, pool, projection, z, ba, b, a, state_batch_indices, cu_seqlens,
            retrieve_parent_token, out, algorithm, enable_pdl, early_state_load,
        )  # fmt: skip
        return out

    def prefill(
        self,
        pool: Pool | None,
        projection: Tensor,
        state_batch_indices: Tensor | None = None,
        *,
        z: Tensor | None = None,
        ba: Tensor | None = None,
        b: Tensor | None = None,
        a: Tensor | None = None,
        query_start_loc: Tensor | None = None,
        max_query_len: int | None = None,
        has_initial_state: Tensor | None = None,
        checkpoint_offsets: Tensor | None = None,
        checkpoint_indices: Tensor | None = None,
        out: Written | None = None,
        workspace: Written | None = None,
        algorithm: str = "auto",
        enable_pdl: bool = False,
    ) -> Tensor:
        """The same for packed sequences of any length. It leaves their slots settled.

        `...` is `tokens`. A checkpoint is a whole slot, from which a request can go on.

        Args:
            pool: One that holds this layer's slots. Without, sequences start from zero and nothing
                is kept.
            projection: `[..., width]`.
            state_batch_indices: `[batch]`; each sequence's slot. By default sequence i has slot i.
                A pad outputs zeros.
            z: `[..., heads * head_dim]`, if the gate is not in the projection.
            ba: For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.
            b: Otherwise for the delta rule, `[..., heads]`.
            a: Likewise; for KDA, `[..., heads * key_dim]`.
            query_start_loc: `[sequences + 1]` offsets. By default all tokens are one sequence.
            max_query_len: With `query_start_loc`, the most tokens that a sequence has. It only
                decides whether long ones are cut along time, so a wrong value costs speed alone.
            has_initial_state: `[sequences]` flags. A sequence without one starts from zero, and its
                slot is not read.
            checkpoint_offsets: `[sequences]` or `[sequences, checkpoints]`. The state after that
                many of the sequence's tokens is kept; 0 means none, and more than it has means all.
            checkpoint_indices: Shaped like `checkpoint_offsets`; the slot for each.
            out: `[..., heads * head_dim]`. Allocated if absent.
            workspace: uint8, of at least the plan's `workspace_bytes`; it may hold anything.
                Allocated if absent and needed.
            algorithm: "auto", "wgmma", "mma" or "sequential".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

        Returns:
            `out`.

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        if out is None:
            out = self._empty_output(projection)
        library = library_for(out, projection, z, ba, b, a, self)
        lacking = library.layer_prefill(
            self, pool, projection, z, ba, b, a, state_batch_indices, query_start_loc,
            max_query_len, has_initial_state, checkpoint_offsets, checkpoint_indices, out,
            workspace, algorithm, enable_pdl,
        )  # fmt: skip
        if lacking:
            workspace = new_workspace(out, lacking)
            library.layer_prefill(
                self, pool, projection, z, ba, b, a, state_batch_indices, query_start_loc,
                max_query_len, has_initial_state, checkpoint_offsets, checkpoint_indices, out,
                workspace, algorithm, enable_pdl,
            )  # fmt: skip
        return out


class Mamba2Layer(Layer):
    """A Mamba-2 layer. Its projection holds z, x, B, C and dt, and its channels are x, B and C.

    It keeps views of the weights, and so sees what is later written into them.

    Args:
        conv_weight: `[channels, width]` or `[channels, 1, width]`, oldest input first.
        A: `[heads]`.
        conv_bias: `[channels]`.
        conv_activation: "silu", or none.
        norm_weight: `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is
            no norm.
        norm_eps: Added to the norm's mean.
        gate_activation: "silu", "sigmoid", or none for a layer that leaves the gate to its caller.
        norm_before_gate: Whether the norm comes before the gate. By default it does in the delta
            rule only.
        dtype: Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
            `conv_weight`.
        head_dim: The channels of x in a head.
        dstate: The channels of B in a group. The groups follow from that.
        D: `[heads]` or `[heads, head_dim]`.
        dt_bias: `[heads]`.
        dt_softplus: Whether dt goes through a softplus.
        dt_limit: The `(low, high)` to which dt is clamped.
        norm_group_size: By default the channels of one group of heads.
    """

    def __init__(
        self,
        conv_weight: Tensor,
        A: Tensor,
        *,
        conv_bias: Tensor | None = None,
        conv_activation: str | None = "silu",
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-06,
        gate_activation: str | None = "silu",
        norm_before_gate: bool | None = None,
        dtype: str | None = None,
        head_dim: int,
        dstate: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = True,
        dt_limit: tuple[float, float] | None = None,
        norm_group_size: int | None = None,
    ) -> None:
        self._open(
            "make_mamba2_layer", conv_weight=conv_weight, conv_bias=conv_bias,
            conv_activation=conv_activation, norm_weight=norm_weight, norm_eps=norm_eps,
            gate_activation=gate_activation, norm_before_gate=norm_before_gate, dtype=dtype, A=A,
            head_dim=head_dim, dstate=dstate, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus,
            dt_limit=dt_limit, norm_group_size=norm_group_size,
        )  # fmt: skip


class GatedDeltaNetLayer(Layer):
    """A Gated DeltaNet layer. Its projection holds q, k, v and, if it has room, z. Its channels are
    q, k and v.

    The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
    and so sees what is later written into them.

    Args:
        conv_weight: `[channels, width]` or `[channels, 1, width]`, oldest input first.
        A_log: `[heads]`.
        conv_bias: `[channels]`.
        conv_activation: "silu", or none.
        norm_weight: `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is
            no norm.
        norm_eps: Added to the norm's mean.
        gate_activation: "silu", "sigmoid", or none for a layer that leaves the gate to its caller.
        norm_before_gate: Whether the norm comes before the gate. By default it does in the delta
            rule only.
        dtype: Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
            `conv_weight`.
        key_dim: The channels of k in a key head. The key heads follow.
        value_dim: The channels of v in a head.
        dt_bias: `[heads]`.
        beta_scale: Multiplies `sigmoid(b)`.
        scale: Of q. By default `key_dim ** -0.5`.
        use_qk_l2norm: Divides q and k by the root of 1e-6 plus their sum of squares.
        interleaved: `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next.
    """

    def __init__(
        self,
        conv_weight: Tensor,
        A_log: Tensor,
        *,
        conv_bias: Tensor | None = None,
        conv_activation: str | None = "silu",
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-06,
        gate_activation: str | None = "silu",
        norm_before_gate: bool | None = None,
        dtype: str | None = None,
        key_dim: int,
        value_dim: int,
        dt_bias: Tensor | None = None,
        beta_scale: float = 1.0,
        scale: float | None = None,
        use_qk_l2norm: bool = True,
        interleaved: bool = False,
    ) -> None:
        self._open(
            "make_gated_delta_net_layer", conv_weight=conv_weight, conv_bias=conv_bias,
            conv_activation=conv_activation, norm_weight=norm_weight, norm_eps=norm_eps,
            gate_activation=gate_activation, norm_before_gate=norm_before_gate, dtype=dtype,
            A_log=A_log, key_dim=key_dim, value_dim=value_dim, dt_bias=dt_bias,
            beta_scale=beta_scale, scale=scale, use_qk_l2norm=use_qk_l2norm,
            interleaved=interleaved,
        )  # fmt: skip


class KdaLayer(Layer):
    """A KDA layer, with a decay for each key channel. Its projection holds q, k, v and, if it has
    room, z. Its channels are q, k and v.

    The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
    and so sees what is later written into them.

    Args:
        conv_weight: `[channels, width]` or `[channels, 1, width]`, oldest input first.
        A_log: `[heads]`.
        conv_bias: `[channels]`.
        conv_activation: "silu", or none.
        norm_weight: `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is
            no norm.
        norm_eps: Added to the norm's mean.
        gate_activation: "silu", "sigmoid", or none for a layer that leaves the gate to its caller.
        norm_before_gate: Whether the norm comes before the gate. By default it does in the delta
            rule only.
        dtype: Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
            `conv_weight`.
        key_dim: The channels of k in a key head. The key heads follow.
        value_dim: The channels of v in a head.
        dt_bias: `[heads * key_dim]`, `[heads, key_dim]` or `[heads]`.
        beta_scale: Multiplies `sigmoid(b)`.
        scale: Of q. By default `key_dim ** -0.5`.
        use_qk_l2norm: Divides q and k by the root of 1e-6 plus their sum of squares.
        lower_bound: Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
    """

    def __init__(
        self,
        conv_weight: Tensor,
        A_log: Tensor,
        *,
        conv_bias: Tensor | None = None,
        conv_activation: str | None = "silu",
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-06,
        gate_activation: str | None = "silu",
        norm_before_gate: bool | None = None,
        dtype: str | None = None,
        key_dim: int,
        value_dim: int,
        dt_bias: Tensor | None = None,
        beta_scale: float = 1.0,
        scale: float | None = None,
        use_qk_l2norm: bool = True,
        lower_bound: float | None = None,
    ) -> None:
        self._open(
            "make_kda_layer", conv_weight=conv_weight, conv_bias=conv_bias,
            conv_activation=conv_activation, norm_weight=norm_weight, norm_eps=norm_eps,
            gate_activation=gate_activation, norm_before_gate=norm_before_gate, dtype=dtype,
            A_log=A_log, key_dim=key_dim, value_dim=value_dim, dt_bias=dt_bias,
            beta_scale=beta_scale, scale=scale, use_qk_l2norm=use_qk_l2norm,
            lower_bound=lower_bound,
        )  # fmt: skip


class Pool(PoolHandle):
    """The slots of any number of layers that have one kind and one size.

    Give either `slots`, and it allocates empty ones, or an engine's memory: a tensor for each layer
    in each list that the format has, all with the same strides. A slot of that memory must be
    cleared, copied into, or prefilled without an initial state before anything else. A pool of 0
    slots tells the shapes and dtypes, and the bytes that a slot needs.

    Args:
        layers: Those whose slots it holds.
        slots: How many to allocate.
        state_format: "float32", "bfloat16", "float16", "int16", "int8" or "byte_planes". By default
            the dtype of `states`, or "float32".
        max_tokens: The most that a sequence has in a step, up to 16.
        log_length: The tokens that a slot logs before its state is written, from `max_tokens` to
            16. With 0 there is no log: slots are always settled, and drafts cannot be rejected.
        states: Each `[slots, heads, head_dim, dstate]`; byte planes double the rows.
        conv_states: Each `[slots, channels, columns]`.
        logs: Each uint8 `[slots, bytes]`, aligned to 16 bytes.
        state_scales: Each `[slots, heads, scales]`, for the integer formats.
        conv_history: Without a log, how many of a convolution state's first columns are past
            inputs. By default one fewer than the width.
        pad_slot_id: Every call skips this slot, like any outside the pool.
        rand_seed: One int64. With it, states are rounded at random, so that errors do not add up.
        philox_rounds: Of the generator for that.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        slots: int | None = None,
        *,
        state_format: str | None = None,
        max_tokens: int = 1,
        log_length: int = 16,
        states: Sequence[Written] = (),
        conv_states: Sequence[Written] = (),
        logs: Sequence[Written] = (),
        state_scales: Sequence[Written] = (),
        conv_history: int | None = None,
        pad_slot_id: int = -1,
        rand_seed: Tensor | None = None,
        philox_rounds: int = 10,
    ) -> None:
        self._open(
            "make_pool", layers=layers, slots=slots, state_format=state_format,
            max_tokens=max_tokens, log_length=log_length, states=states, conv_states=conv_states,
            logs=logs, state_scales=state_scales, conv_history=conv_history,
            pad_slot_id=pad_slot_id, rand_seed=rand_seed, philox_rounds=philox_rounds,
        )  # fmt: skip

    def accept(
        self,
        state_batch_indices: Tensor,
        num_accepted_tokens: Tensor,
        *,
        accepted_token_indices: Tensor | None = None,
        algorithm: str = "auto",
        enable_pdl: bool = False,
    ) -> None:
        """Keeps some of the drafts of those slots' last step, and drops the rest.

        A slot has drafts from a step until it is next accepted, stepped, prefilled, settled or
        cleared. One that has none stays as it is.

        Args:
            state_batch_indices: `[requests]` slots.
            num_accepted_tokens: `[requests]`; each is clamped to between 1 and the drafts.
            accepted_token_indices: `[batch, T]`; after a tree, which tokens were accepted.
            algorithm: "auto" or "simple".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        library = library_for(state_batch_indices)
        library.pool_accept(
            self, state_batch_indices, num_accepted_tokens, accepted_token_indices, algorithm,
            enable_pdl,
        )  # fmt: skip

    def copy(
        self,
        state_batch_indices: Tensor,
        dst_state_batch_indices: Tensor,
        *,
        algorithm: str = "auto",
        enable_pdl: bool = False,
    ) -> None:
        """Makes other slots the same as those, with their drafts. Several may copy one slot.

        Args:
            state_batch_indices: `[requests]` slots.
            dst_state_batch_indices: `[requests]` slots, none of which another one reads.
            algorithm: "auto" or "simple".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        library = library_for(state_batch_indices)
        library.pool_copy(self, state_batch_indices, dst_state_batch_indices, algorithm, enable_pdl)

    def clear(
        self,
        state_batch_indices: Tensor,
        *,
        algorithm: str = "auto",
        enable_pdl: bool = False,
    ) -> None:
        """Makes those slots what they are before a request's first token.

        Args:
            state_batch_indices: `[requests]` slots.
            algorithm: "auto" or "simple".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        library = library_for(state_batch_indices)
        library.pool_clear(self, state_batch_indices, algorithm, enable_pdl)

    def settle(
        self,
        state_batch_indices: Tensor,
        *,
        into: Pool | None = None,
        dst_state_batch_indices: Tensor | None = None,
        algorithm: str = "auto",
        enable_pdl: bool = False,
    ) -> None:
        """Makes the states and convolution states of those slots ordinary, and empties their logs.

        With `into`, it leaves those slots as they are, and puts the result in another pool's, which
        may have another format.

        Args:
            state_batch_indices: `[requests]` slots.
            into: A pool with as many layers, of the same kind and size.
            dst_state_batch_indices: `[requests]` slots of `into`. By default request i has slot i.
            algorithm: "auto" or "simple".
            enable_pdl: Launches as a programmatic dependent of the kernel before (sm_90 and later).

        Raises:
            TypeError, ValueError: For a bad argument, before any buffer is touched.
            RuntimeError: If a GPU call lacks the driver, or both a cached kernel and NVRTC.
        """
        library = library_for(state_batch_indices)
        library.pool_settle(
            self, state_batch_indices, into, dst_state_batch_indices, algorithm, enable_pdl
        )
