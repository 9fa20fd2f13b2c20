// Written by `python -m api` from api/operations. Edit those, not this.
//
// Include plait/c_api.h, which gives the rules that all of these follow.
#pragma once

// NOLINTBEGIN(modernize-use-using): this is C.

typedef struct plait_mamba2_layer_args {
  uint64_t struct_size;
  /// `[channels, width]` or `[channels, 1, width]`, oldest input first. Required.
  const plait_tensor* conv_weight;
  /// `[channels]`.
  const plait_tensor* conv_bias;
  /// "silu", or none. Default: "silu".
  const char* conv_activation;
  /// `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is no norm.
  const plait_tensor* norm_weight;
  /// Added to the norm's mean. Default: 1e-06.
  double norm_eps;
  /// "silu", "sigmoid", or none for a layer that leaves the gate to its caller. Default: "silu".
  const char* gate_activation;
  /// Whether the norm comes before the gate. By default it does in the delta rule only.
  const plait_flag* norm_before_gate;
  /// Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
  /// `conv_weight`.
  const char* dtype;
  /// `[heads]`. Required.
  const plait_tensor* A;
  /// The channels of x in a head. Required.
  int64_t head_dim;
  /// The channels of B in a group. The groups follow from that. Required.
  int64_t dstate;
  /// `[heads]` or `[heads, head_dim]`.
  const plait_tensor* D;
  /// `[heads]`.
  const plait_tensor* dt_bias;
  /// Whether dt goes through a softplus. Default: 1.
  plait_flag dt_softplus;
  /// The `(low, high)` to which dt is clamped.
  const plait_interval* dt_limit;
  /// By default the channels of one group of heads.
  const int64_t* norm_group_size;
} plait_mamba2_layer_args;

plait_status plait_mamba2_layer_init(plait_mamba2_layer_args* args, size_t struct_size);
/// A Mamba-2 layer. Its projection holds z, x, B, C and dt, and its channels are x, B and C.
///
/// It keeps views of the weights, and so sees what is later written into them.
plait_status plait_make_mamba2_layer(const plait_mamba2_layer_args* args, plait_layer** made);

typedef struct plait_gated_delta_net_layer_args {
  uint64_t struct_size;
  /// `[channels, width]` or `[channels, 1, width]`, oldest input first. Required.
  const plait_tensor* conv_weight;
  /// `[channels]`.
  const plait_tensor* conv_bias;
  /// "silu", or none. Default: "silu".
  const char* conv_activation;
  /// `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is no norm.
  const plait_tensor* norm_weight;
  /// Added to the norm's mean. Default: 1e-06.
  double norm_eps;
  /// "silu", "sigmoid", or none for a layer that leaves the gate to its caller. Default: "silu".
  const char* gate_activation;
  /// Whether the norm comes before the gate. By default it does in the delta rule only.
  const plait_flag* norm_before_gate;
  /// Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
  /// `conv_weight`.
  const char* dtype;
  /// `[heads]`. Required.
  const plait_tensor* A_log;
  /// The channels of k in a key head. The key heads follow. Required.
  int64_t key_dim;
  /// The channels of v in a head. Required.
  int64_t value_dim;
  /// `[heads]`.
  const plait_tensor* dt_bias;
  /// Multiplies `sigmoid(b)`. Default: 1.0.
  double beta_scale;
  /// Of q. By default `key_dim ** -0.5`.
  const double* scale;
  /// Divides q and k by the root of 1e-6 plus their sum of squares. Default: 1.
  plait_flag use_qk_l2norm;
  /// `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next. Default: 0.
  plait_flag interleaved;
} plait_gated_delta_net_layer_args;

plait_status plait_gated_delta_net_layer_init(plait_gated_delta_net_layer_args* args,
                                              size_t struct_size);
/// A Gated DeltaNet layer. Its projection holds q, k, v and, if it has room, z. Its channels are q,
/// k and v.
///
/// The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
/// and so sees what is later written into them.
plait_status plait_make_gated_delta_net_layer(const plait_gated_delta_net_layer_args* args,
                                              plait_layer** made);

typedef struct plait_kda_layer_args {
  uint64_t struct_size;
  /// `[channels, width]` or `[channels, 1, width]`, oldest input first. Required.
  const plait_tensor* conv_weight;
  /// `[channels]`.
  const plait_tensor* conv_bias;
  /// "silu", or none. Default: "silu".
  const char* conv_activation;
  /// `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is no norm.
  const plait_tensor* norm_weight;
  /// Added to the norm's mean. Default: 1e-06.
  double norm_eps;
  /// "silu", "sigmoid", or none for a layer that leaves the gate to its caller. Default: "silu".
  const char* gate_activation;
  /// Whether the norm comes before the gate. By default it does in the delta rule only.
  const plait_flag* norm_before_gate;
  /// Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
  /// `conv_weight`.
  const char* dtype;
  /// `[heads]`. Required.
  const plait_tensor* A_log;
  /// The channels of k in a key head. The key heads follow. Required.
  int64_t key_dim;
  /// The channels of v in a head. Required.
  int64_t value_dim;
  /// `[heads * key_dim]`, `[heads, key_dim]` or `[heads]`.
  const plait_tensor* dt_bias;
  /// Multiplies `sigmoid(b)`. Default: 1.0.
  double beta_scale;
  /// Of q. By default `key_dim ** -0.5`.
  const double* scale;
  /// Divides q and k by the root of 1e-6 plus their sum of squares. Default: 1.
  plait_flag use_qk_l2norm;
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  const double* lower_bound;
} plait_kda_layer_args;

plait_status plait_kda_layer_init(plait_kda_layer_args* args, size_t struct_size);
/// A KDA layer, with a decay for each key channel. Its projection holds q, k, v and, if it has
/// room, z. Its channels are q, k and v.
///
/// The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
/// and so sees what is later written into them.
plait_status plait_make_kda_layer(const plait_kda_layer_args* args, plait_layer** made);

typedef struct plait_pool_args {
  uint64_t struct_size;
  /// Those whose slots it holds. Required.
  plait_layers layers;
  /// How many to allocate.
  const int64_t* slots;
  /// "float32", "bfloat16", "float16", "int16", "int8" or "byte_planes". By default the dtype of
  /// `states`, or "float32".
  const char* state_format;
  /// The most that a sequence has in a step, up to 16. Default: 1.
  int64_t max_tokens;
  /// The tokens that a slot logs before its state is written, from `max_tokens` to 16. With 0 there
  /// is no log: slots are always settled, and drafts cannot be rejected. Default: 16.
  int64_t log_length;
  /// Each `[slots, heads, head_dim, dstate]`; byte planes double the rows. Written.
  plait_tensors states;
  /// Each `[slots, channels, columns]`. Written.
  plait_tensors conv_states;
  /// Each uint8 `[slots, bytes]`, aligned to 16 bytes. Written.
  plait_tensors logs;
  /// Each `[slots, heads, scales]`, for the integer formats. Written.
  plait_tensors state_scales;
  /// Without a log, how many of a convolution state's first columns are past inputs. By default one
  /// fewer than the width.
  const int64_t* conv_history;
  /// Every call skips this slot, like any outside the pool. Default: -1.
  int64_t pad_slot_id;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
} plait_pool_args;

plait_status plait_pool_init(plait_pool_args* args, size_t struct_size);
/// The slots of any number of layers that have one kind and one size.
///
/// Give either `slots`, and it allocates empty ones, or an engine's memory: a tensor for each layer
/// in each list that the format has, all with the same strides. A slot of that memory must be
/// cleared, copied into, or prefilled without an initial state before anything else. A pool of 0
/// slots tells the shapes and dtypes, and the bytes that a slot needs.
plait_status plait_make_pool(const plait_pool_args* args, plait_pool** made);

typedef struct plait_causal_conv1d_update_args {
  uint64_t struct_size;
  /// `[batch, channels]`, `[batch, channels, T]`, or with `cu_seqlens` `[tokens, channels]`.
  /// Required.
  const plait_tensor* x;
  /// `[slots, channels, columns]`, updated in place. Required. Written.
  const plait_tensor* conv_state;
  /// `[channels, conv width]`, oldest input first. Required.
  const plait_tensor* weight;
  /// `[channels]`.
  const plait_tensor* bias;
  /// "silu", or none.
  const char* activation;
  /// How many of a convolution state's first columns are past inputs. By default one fewer than the
  /// width.
  const int64_t* history;
  /// Shaped like `x`, and may be `x`. Required. Written.
  const plait_tensor* out;
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  const plait_tensor* state_batch_indices;
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// Writes no slot. Default: 0.
  plait_flag disable_state_update;
  /// `[batch + 1]` offsets of packed sequences.
  const plait_tensor* cu_seqlens;
  /// `[batch]`; the window starts at column `count - 1`. The state then keeps every new token, and
  /// needs `T - 1` more columns.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[rows, steps, channels, history]`; receives the window after each token. Written.
  const plait_tensor* intermediate_states_buffer;
  /// `[batch]` rows of that buffer. By default, the slots read.
  const plait_tensor* intermediate_state_indices;
  /// The most tokens that a sequence has, or 0 if not known. Default: 0.
  int64_t cache_steps;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  /// Default: 0.
  plait_flag early_state_load;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
} plait_causal_conv1d_update_args;

plait_status plait_causal_conv1d_update_init(plait_causal_conv1d_update_args* args,
                                             size_t struct_size);
/// One step of the convolution, or up to 16 draft tokens per sequence.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
plait_status plait_causal_conv1d_update(const plait_causal_conv1d_update_args* args, void* stream);
plait_status plait_causal_conv1d_update_explain(const plait_causal_conv1d_update_args* args,
                                                const char* target, plait_plan* plan);
plait_status plait_causal_conv1d_update_precompile(const plait_causal_conv1d_update_args* args,
                                                   const char* target, int64_t* kernels);

typedef struct plait_causal_conv1d_prefill_args {
  uint64_t struct_size;
  /// `[tokens, channels]`, or without `query_start_loc` also `[sequences, length, channels]`.
  /// Required.
  const plait_tensor* x;
  /// `[channels, conv width]`, oldest input first. Required.
  const plait_tensor* weight;
  /// `[channels]`.
  const plait_tensor* bias;
  /// "silu", or none.
  const char* activation;
  /// How many of a convolution state's first columns are past inputs. By default one fewer than the
  /// width.
  const int64_t* history;
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  const plait_tensor* query_start_loc;
  /// `[sequences or slots]`, then one state's axes. By default zero.
  const plait_tensor* initial_states;
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  const plait_tensor* has_initial_state;
  /// Shaped like `initial_states`, and may be it. If its steps have a log, empty that first: with
  /// `flush`, or for a new request with `reset_states`. Written.
  const plait_tensor* final_states;
  /// `[sequences]` slots of both. By default sequence i has row i.
  const plait_tensor* state_batch_indices;
  /// `[sequences]` slots of `final_states`, if they differ.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  const plait_tensor* checkpoint_offsets;
  /// Shaped like `checkpoint_offsets`; the slot for each.
  const plait_tensor* checkpoint_indices;
  /// The pool of those slots. By default `final_states`. Written.
  const plait_tensor* checkpoint_states;
  /// Shaped like `x`, and may be `x`. Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// "auto", or "tiled" on a GPU and "simple" on the CPU. Default: "auto".
  const char* algorithm;
} plait_causal_conv1d_prefill_args;

plait_status plait_causal_conv1d_prefill_init(plait_causal_conv1d_prefill_args* args,
                                              size_t struct_size);
/// The convolution of `causal_conv1d_update` over sequences of any length.
plait_status plait_causal_conv1d_prefill(const plait_causal_conv1d_prefill_args* args,
                                         void* stream);
plait_status plait_causal_conv1d_prefill_explain(const plait_causal_conv1d_prefill_args* args,
                                                 const char* target, plait_plan* plan);
plait_status plait_causal_conv1d_prefill_precompile(const plait_causal_conv1d_prefill_args* args,
                                                    const char* target, int64_t* kernels);

typedef struct plait_gated_rms_norm_args {
  uint64_t struct_size;
  /// `[tokens, width]`, or with two leading axes, such as `[tokens, heads, head_dim]`. Required.
  const plait_tensor* x;
  /// `[width]`. By default ones.
  const plait_tensor* weight;
  /// Shaped like `x`. By default there is no gate.
  const plait_tensor* z;
  /// The channels that share a mean. By default the width.
  const int64_t* group_size;
  /// Added to the mean. Default: 1e-06.
  double eps;
  /// "silu" or "sigmoid". Default: "silu".
  const char* activation;
  /// Whether the norm comes before the gate. Default: 0.
  plait_flag norm_before_gate;
  /// Shaped like `x`, and may be `x` or `z`. Required. Written.
  const plait_tensor* out;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
} plait_gated_rms_norm_args;

plait_status plait_gated_rms_norm_init(plait_gated_rms_norm_args* args, size_t struct_size);
/// RMSNorm of each group of channels, gated by `z` before or after.
///
/// With `g = activation(z)`, in fp32:
///
///     y = weight * (x * g) / sqrt(mean((x * g) ** 2) + eps)  # Mamba-2
///     y = weight * g * x / sqrt(mean(x ** 2) + eps)          # norm_before_gate: the delta rule
plait_status plait_gated_rms_norm(const plait_gated_rms_norm_args* args, void* stream);
plait_status plait_gated_rms_norm_explain(const plait_gated_rms_norm_args* args, const char* target,
                                          plait_plan* plan);
plait_status plait_gated_rms_norm_precompile(const plait_gated_rms_norm_args* args,
                                             const char* target, int64_t* kernels);

typedef struct plait_selective_state_update_args {
  uint64_t struct_size;
  /// `[slots, heads, head_dim, dstate]`, updated in place. Required. Written.
  const plait_tensor* state;
  /// `[..., heads, head_dim]`. Required.
  const plait_tensor* x;
  /// Shaped like `x`. Required.
  const plait_tensor* dt;
  /// `[heads, head_dim, dstate]`. Required.
  const plait_tensor* A;
  /// `[..., groups, dstate]`. Required.
  const plait_tensor* B;
  /// Shaped like `B`. Required.
  const plait_tensor* C;
  /// `[heads, head_dim]`.
  const plait_tensor* D;
  /// Shaped like `x`.
  const plait_tensor* z;
  /// `[heads, head_dim]`.
  const plait_tensor* dt_bias;
  /// Whether dt goes through a softplus. Default: 0.
  plait_flag dt_softplus;
  /// The `(low, high)` to which dt is clamped.
  const plait_interval* dt_limit;
  /// Shaped like `x`, and may be `x`. Required. Written.
  const plait_tensor* out;
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  const plait_tensor* state_batch_indices;
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// Writes no slot. Default: 0.
  plait_flag disable_state_update;
  /// `[batch + 1]` offsets of packed sequences.
  const plait_tensor* cu_seqlens;
  /// `[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps that many of
  /// the last step's tokens, even if this step has none.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[rows, steps]`, then one state's axes; receives the state after each token. Written.
  const plait_tensor* intermediate_states_buffer;
  /// `[batch]` rows of that buffer. By default, the slots read.
  const plait_tensor* intermediate_state_indices;
  /// The most tokens that a sequence has, or 0 if not known. Default: 0.
  int64_t cache_steps;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  /// Default: 0.
  plait_flag early_state_load;
  /// `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and `state` is
  /// written only when it is full. Calls that are not given it cannot know: `flush` before one
  /// reads the slot, and `reset_states` with it before one replaces it. Written.
  const plait_tensor* log;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// The same for `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_state_scales;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
  /// "auto", "simple", "vertical" or "horizontal". Default: "auto".
  const char* algorithm;
  /// A sequence that reads `pad_slot_id` gets the output of a zero state, as in FlashInfer, and not
  /// zeros. It still writes no state. Not with `log`. Default: 0.
  plait_flag pad_reads_zero;
} plait_selective_state_update_args;

plait_status plait_selective_state_update_init(plait_selective_state_update_args* args,
                                               size_t struct_size);
/// One Mamba decode step, or up to 16 draft tokens per sequence.
///
/// For each token, head and channel, in fp32:
///
///     dt = clamp(softplus(dt + dt_bias), *dt_limit)
///     s = s * exp(A * dt) + dt * x * B
///     y = (s . C + D * x) * silu(z)
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. If `state` has no heads
/// axis (Mamba-1), no tensor has a heads or a groups axis. For Mamba-2, expand `dt`, `A`, `D` and
/// `dt_bias` with stride 0.
plait_status plait_selective_state_update(const plait_selective_state_update_args* args,
                                          void* stream);
plait_status plait_selective_state_update_explain(const plait_selective_state_update_args* args,
                                                  const char* target, plait_plan* plan);
plait_status plait_selective_state_update_precompile(const plait_selective_state_update_args* args,
                                                     const char* target, int64_t* kernels);

typedef struct plait_mamba2_layer_step_args {
  uint64_t struct_size;
  /// `[slots, heads, head_dim, dstate]`, updated in place. Required. Written.
  const plait_tensor* state;
  /// `[slots, channels, columns]`, updated in place. The channels are x, B and C. Required.
  /// Written.
  const plait_tensor* conv_state;
  /// `[..., width]`, holding z, x, B, C and dt, or all but z. Required.
  const plait_tensor* projection;
  /// `[channels, conv width]`, oldest input first. Required.
  const plait_tensor* conv_weight;
  /// `[channels]`.
  const plait_tensor* conv_bias;
  /// "silu", or none. Default: "silu".
  const char* conv_activation;
  /// How many of a convolution state's first columns are past inputs. By default one fewer than the
  /// width.
  const int64_t* conv_history;
  /// `[heads * head_dim]`. Without it, there is no norm.
  const plait_tensor* norm_weight;
  /// Added to the norm's mean. Default: 1e-06.
  double norm_eps;
  /// "silu" or "sigmoid". Default: "silu".
  const char* gate_activation;
  /// Whether the norm comes before the gate. By default as in the family's models. Default: 0.
  plait_flag norm_before_gate;
  /// `[..., heads * head_dim]`. Required. Written.
  const plait_tensor* out;
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  const plait_tensor* state_batch_indices;
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// Writes no slot. Default: 0.
  plait_flag disable_state_update;
  /// `[batch + 1]` offsets of packed sequences.
  const plait_tensor* cu_seqlens;
  /// `[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps that many of
  /// the last step's tokens, even if this step has none.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[rows, steps]`, then one state's axes; receives the state after each token. Written.
  const plait_tensor* intermediate_states_buffer;
  /// `[batch]` rows of that buffer. By default, the slots read.
  const plait_tensor* intermediate_state_indices;
  /// The most tokens that a sequence has, or 0 if not known. Default: 0.
  int64_t cache_steps;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  /// Default: 0.
  plait_flag early_state_load;
  /// `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and `state` is
  /// written only when it is full. Calls that are not given it cannot know: `flush` before one
  /// reads the slot, and `reset_states` with it before one replaces it. Written.
  const plait_tensor* log;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// The same for `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_state_scales;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
  /// `[rows, steps, channels, conv_history]`; goes with `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_conv_windows;
  /// "auto", "cluster" or "split". Default: "auto".
  const char* algorithm;
  /// `[heads]`. Required.
  const plait_tensor* A;
  /// `[heads]` or `[heads, head_dim]`.
  const plait_tensor* D;
  /// `[heads]`.
  const plait_tensor* dt_bias;
  /// Whether dt goes through a softplus. Default: 0.
  plait_flag dt_softplus;
  /// The `(low, high)` to which dt is clamped.
  const plait_interval* dt_limit;
  /// By default the channels of one group of heads.
  const int64_t* norm_group_size;
  /// `[..., heads * head_dim]`, if it is not in the projection.
  const plait_tensor* z;
} plait_mamba2_layer_step_args;

plait_status plait_mamba2_layer_step_init(plait_mamba2_layer_step_args* args, size_t struct_size);
/// A layer's decode step, between its input and output projections.
///
/// It is `causal_conv1d_update`, `selective_state_update` and `gated_rms_norm` in one call. `...`
/// is as for `selective_state_update`.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
plait_status plait_mamba2_layer_step(const plait_mamba2_layer_step_args* args, void* stream);
plait_status plait_mamba2_layer_step_explain(const plait_mamba2_layer_step_args* args,
                                             const char* target, plait_plan* plan);
plait_status plait_mamba2_layer_step_precompile(const plait_mamba2_layer_step_args* args,
                                                const char* target, int64_t* kernels);

typedef struct plait_ssd_prefill_args {
  uint64_t struct_size;
  /// `[tokens, heads, head_dim]`. Required.
  const plait_tensor* x;
  /// `[tokens, heads]`. Required.
  const plait_tensor* dt;
  /// `[heads]`. Required.
  const plait_tensor* A;
  /// `[tokens, groups, dstate]`. Required.
  const plait_tensor* B;
  /// Shaped like `B`. Required.
  const plait_tensor* C;
  /// `[heads]` or `[heads, head_dim]`.
  const plait_tensor* D;
  /// Shaped like `x`.
  const plait_tensor* z;
  /// `[heads]`.
  const plait_tensor* dt_bias;
  /// Whether dt goes through a softplus. Default: 0.
  plait_flag dt_softplus;
  /// The `(low, high)` to which dt is clamped.
  const plait_interval* dt_limit;
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  const plait_tensor* query_start_loc;
  /// `[sequences or slots]`, then one state's axes. By default zero.
  const plait_tensor* initial_states;
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  const plait_tensor* has_initial_state;
  /// Shaped like `initial_states`, and may be it. If its steps have a log, empty that first: with
  /// `flush`, or for a new request with `reset_states`. Written.
  const plait_tensor* final_states;
  /// `[sequences]` slots of both. By default sequence i has row i.
  const plait_tensor* state_batch_indices;
  /// `[sequences]` slots of `final_states`, if they differ.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  const plait_tensor* checkpoint_offsets;
  /// Shaped like `checkpoint_offsets`; the slot for each.
  const plait_tensor* checkpoint_indices;
  /// The pool of those slots. By default `final_states`. Written.
  const plait_tensor* checkpoint_states;
  /// Shaped like `x`, and may be `x`. Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// "auto", "wgmma", "mma" or "sequential". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `query_start_loc`, the most tokens that a sequence has. It only decides whether long ones
  /// are cut along time, so a wrong value costs speed alone.
  const int64_t* max_query_len;
} plait_ssd_prefill_args;

plait_status plait_ssd_prefill_init(plait_ssd_prefill_args* args, size_t struct_size);
/// The recurrence of `selective_state_update` over packed sequences.
///
/// To work on a slot pool in place, pass it as both `initial_states` and `final_states`, with
/// `state_batch_indices`.
plait_status plait_ssd_prefill(const plait_ssd_prefill_args* args, void* stream);
plait_status plait_ssd_prefill_explain(const plait_ssd_prefill_args* args, const char* target,
                                       plait_plan* plan);
plait_status plait_ssd_prefill_precompile(const plait_ssd_prefill_args* args, const char* target,
                                          int64_t* kernels);

typedef struct plait_gated_delta_rule_update_args {
  uint64_t struct_size;
  /// `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes may be the
  /// contiguous one. Required. Written.
  const plait_tensor* state;
  /// `[..., key_heads, key_dim]`. Required.
  const plait_tensor* q;
  /// Shaped like `q`. Required.
  const plait_tensor* k;
  /// `[..., heads, value_dim]`. Required.
  const plait_tensor* v;
  /// `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
  const plait_tensor* alpha;
  /// In place of `alpha`.
  const plait_tensor* log_alpha;
  /// In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
  const plait_tensor* a;
  /// `[heads]`.
  const plait_tensor* A_log;
  /// `[heads]`, or for KDA also `[heads, key_dim]`.
  const plait_tensor* dt_bias;
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  const double* lower_bound;
  /// `[..., heads]`. By default 1.
  const plait_tensor* beta;
  /// In place of `beta`, which is then `beta_scale * sigmoid(b)`.
  const plait_tensor* b;
  /// Multiplies `sigmoid(b)`. Default: 1.0.
  double beta_scale;
  /// Of q. By default `key_dim ** -0.5`.
  const double* scale;
  /// Divides q and k by the root of 1e-6 plus their sum of squares. Default: 0.
  plait_flag use_qk_l2norm;
  /// Shaped like `v`, and may be `v`. Required. Written.
  const plait_tensor* out;
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  const plait_tensor* state_batch_indices;
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// Writes no slot. Default: 0.
  plait_flag disable_state_update;
  /// `[batch + 1]` offsets of packed sequences.
  const plait_tensor* cu_seqlens;
  /// `[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps that many of
  /// the last step's tokens, even if this step has none.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[rows, steps]`, then one state's axes; receives the state after each token. Written.
  const plait_tensor* intermediate_states_buffer;
  /// `[batch]` rows of that buffer. By default, the slots read.
  const plait_tensor* intermediate_state_indices;
  /// The most tokens that a sequence has, or 0 if not known. Default: 0.
  int64_t cache_steps;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  /// Default: 0.
  plait_flag early_state_load;
  /// `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and `state` is
  /// written only when it is full. Calls that are not given it cannot know: `flush` before one
  /// reads the slot, and `reset_states` with it before one replaces it. Written.
  const plait_tensor* log;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// The same for `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_state_scales;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
} plait_gated_delta_rule_update_args;

plait_status plait_gated_delta_rule_update_init(plait_gated_delta_rule_update_args* args,
                                                size_t struct_size);
/// One decode step, or up to 16 draft tokens per sequence.
///
/// For each token and value head, in fp32:
///
///     S = S * alpha
///     S += beta * (v - S @ k) * k.T
///     o = S @ (scale * q)
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
plait_status plait_gated_delta_rule_update(const plait_gated_delta_rule_update_args* args,
                                           void* stream);
plait_status plait_gated_delta_rule_update_explain(const plait_gated_delta_rule_update_args* args,
                                                   const char* target, plait_plan* plan);
plait_status plait_gated_delta_rule_update_precompile(
    const plait_gated_delta_rule_update_args* args, const char* target, int64_t* kernels);

typedef struct plait_gated_delta_rule_prefill_args {
  uint64_t struct_size;
  /// `[tokens, key_heads, key_dim]`. Required.
  const plait_tensor* q;
  /// Shaped like `q`. Required.
  const plait_tensor* k;
  /// `[tokens, heads, value_dim]`. Required.
  const plait_tensor* v;
  /// `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
  const plait_tensor* alpha;
  /// In place of `alpha`.
  const plait_tensor* log_alpha;
  /// In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
  const plait_tensor* a;
  /// `[heads]`.
  const plait_tensor* A_log;
  /// `[heads]`, or for KDA also `[heads, key_dim]`.
  const plait_tensor* dt_bias;
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  const double* lower_bound;
  /// `[..., heads]`. By default 1.
  const plait_tensor* beta;
  /// In place of `beta`, which is then `beta_scale * sigmoid(b)`.
  const plait_tensor* b;
  /// Multiplies `sigmoid(b)`. Default: 1.0.
  double beta_scale;
  /// Of q. By default `key_dim ** -0.5`.
  const double* scale;
  /// Divides q and k by the root of 1e-6 plus their sum of squares. Default: 0.
  plait_flag use_qk_l2norm;
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  const plait_tensor* query_start_loc;
  /// `[sequences or slots]`, then one state's axes. By default zero.
  const plait_tensor* initial_states;
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  const plait_tensor* has_initial_state;
  /// Shaped like `initial_states`, and may be it. If its steps have a log, empty that first: with
  /// `flush`, or for a new request with `reset_states`. Written.
  const plait_tensor* final_states;
  /// `[sequences]` slots of both. By default sequence i has row i.
  const plait_tensor* state_batch_indices;
  /// `[sequences]` slots of `final_states`, if they differ.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  const plait_tensor* checkpoint_offsets;
  /// Shaped like `checkpoint_offsets`; the slot for each.
  const plait_tensor* checkpoint_indices;
  /// The pool of those slots. By default `final_states`. Written.
  const plait_tensor* checkpoint_states;
  /// Shaped like `v`, and may be `v`. Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// "auto", "wgmma", "mma" or "sequential". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `query_start_loc`, the most tokens that a sequence has. It only decides whether long ones
  /// are cut along time, so a wrong value costs speed alone.
  const int64_t* max_query_len;
} plait_gated_delta_rule_prefill_args;

plait_status plait_gated_delta_rule_prefill_init(plait_gated_delta_rule_prefill_args* args,
                                                 size_t struct_size);
/// The recurrence of `gated_delta_rule_update` over packed sequences.
///
/// Below, `...` is `tokens`. KDA has no "wgmma" algorithm.
plait_status plait_gated_delta_rule_prefill(const plait_gated_delta_rule_prefill_args* args,
                                            void* stream);
plait_status plait_gated_delta_rule_prefill_explain(const plait_gated_delta_rule_prefill_args* args,
                                                    const char* target, plait_plan* plan);
plait_status plait_gated_delta_rule_prefill_precompile(
    const plait_gated_delta_rule_prefill_args* args, const char* target, int64_t* kernels);

typedef struct plait_gated_delta_rule_layer_step_args {
  uint64_t struct_size;
  /// `[slots, heads, value_dim, key_dim]`, updated in place. Either of its last two axes may be the
  /// contiguous one. Required. Written.
  const plait_tensor* state;
  /// `[slots, channels, columns]`, updated in place. The channels are q, k and v. Required.
  /// Written.
  const plait_tensor* conv_state;
  /// `[..., width]`, holding q, k, v and, if it has room, z. Required.
  const plait_tensor* projection;
  /// `[channels, conv width]`, oldest input first. Required.
  const plait_tensor* conv_weight;
  /// `[channels]`.
  const plait_tensor* conv_bias;
  /// "silu", or none. Default: "silu".
  const char* conv_activation;
  /// How many of a convolution state's first columns are past inputs. By default one fewer than the
  /// width.
  const int64_t* conv_history;
  /// `[value_dim]`; each head is normed alone. Without it, there is no norm.
  const plait_tensor* norm_weight;
  /// Added to the norm's mean. Default: 1e-06.
  double norm_eps;
  /// "silu" or "sigmoid". Default: "silu".
  const char* gate_activation;
  /// Whether the norm comes before the gate. By default as in the family's models. Default: 1.
  plait_flag norm_before_gate;
  /// `[..., heads * value_dim]`. Required. Written.
  const plait_tensor* out;
  /// The slot that each sequence reads, `[batch]` or `[batch, columns]`. By default sequence i
  /// reads slot i.
  const plait_tensor* state_batch_indices;
  /// `[batch]` slots for the final states, or `[batch, columns]` slots for the state after each
  /// token. By default the final state replaces the one read.
  const plait_tensor* dst_state_batch_indices;
  /// A sequence that reads this slot, or one outside the pool, changes no state and outputs zeros.
  /// Such a destination is skipped. Default: -1.
  int64_t pad_slot_id;
  /// Writes no slot. Default: 0.
  plait_flag disable_state_update;
  /// `[batch + 1]` offsets of packed sequences.
  const plait_tensor* cu_seqlens;
  /// `[batch]`; picks column `count - 1` of `state_batch_indices`, or with `log` keeps that many of
  /// the last step's tokens, even if this step has none.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[rows, steps]`, then one state's axes; receives the state after each token. Written.
  const plait_tensor* intermediate_states_buffer;
  /// `[batch]` rows of that buffer. By default, the slots read.
  const plait_tensor* intermediate_state_indices;
  /// The most tokens that a sequence has, or 0 if not known. Default: 0.
  int64_t cache_steps;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the slots and states before that kernel ends. No kernel that may
  /// still be running may write those, the log, the scales or what says which tokens were accepted.
  /// Default: 0.
  plait_flag early_state_load;
  /// `[slots]`, then `log_shape`, in the inputs' dtype. Tokens are appended to it, and `state` is
  /// written only when it is full. Calls that are not given it cannot know: `flush` before one
  /// reads the slot, and `reset_states` with it before one replaces it. Written.
  const plait_tensor* log;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// The same for `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_state_scales;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
  /// `[rows, steps, channels, conv_history]`; goes with `intermediate_states_buffer`. Written.
  const plait_tensor* intermediate_conv_windows;
  /// "auto", "cluster" or "split". Default: "auto".
  const char* algorithm;
  /// `[..., 2 * heads]`, holding `b` and `a`.
  const plait_tensor* ba;
  /// `[..., heads * value_dim]`, if it is not in the projection. With neither, there is no gate.
  const plait_tensor* z;
  /// `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next. Default: 0.
  plait_flag interleaved;
  /// `[..., heads]`, or for KDA `[..., heads, key_dim]`. By default 1.
  const plait_tensor* alpha;
  /// In place of `alpha`.
  const plait_tensor* log_alpha;
  /// In place of `alpha`, whose log is then `-exp(A_log) * softplus(a + dt_bias)`.
  const plait_tensor* a;
  /// `[heads]`.
  const plait_tensor* A_log;
  /// `[heads]`, or for KDA also `[heads, key_dim]`.
  const plait_tensor* dt_bias;
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  const double* lower_bound;
  /// `[..., heads]`. By default 1.
  const plait_tensor* beta;
  /// In place of `beta`, which is then `beta_scale * sigmoid(b)`.
  const plait_tensor* b;
  /// Multiplies `sigmoid(b)`. Default: 1.0.
  double beta_scale;
  /// Of q. By default `key_dim ** -0.5`.
  const double* scale;
  /// Divides q and k by the root of 1e-6 plus their sum of squares. Default: 0.
  plait_flag use_qk_l2norm;
} plait_gated_delta_rule_layer_step_args;

plait_status plait_gated_delta_rule_layer_step_init(plait_gated_delta_rule_layer_step_args* args,
                                                    size_t struct_size);
/// A layer's decode step, between its input and output projections.
///
/// It is `causal_conv1d_update`, `gated_delta_rule_update` and `gated_rms_norm` in one call. `...`
/// is as for `gated_delta_rule_update`.
///
/// With drafts, `conv_state` does not record where its window is: `num_accepted_tokens` says so.
/// Give a count to every step or to none, and 1 after a prefill or `copy_states`. Repeat it after
/// `flush` or a step of no tokens, which leave the window where it is. Before a prefill or a step
/// without a count, move the window with `copy_states`. A `Pool` has none of these rules.
plait_status plait_gated_delta_rule_layer_step(const plait_gated_delta_rule_layer_step_args* args,
                                               void* stream);
plait_status plait_gated_delta_rule_layer_step_explain(
    const plait_gated_delta_rule_layer_step_args* args, const char* target, plait_plan* plan);
plait_status plait_gated_delta_rule_layer_step_precompile(
    const plait_gated_delta_rule_layer_step_args* args, const char* target, int64_t* kernels);

typedef struct plait_paged_attention_args {
  uint64_t struct_size;
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3. Required.
  const plait_tensor* q;
  /// `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8. Required.
  const plait_tensor* k_cache;
  /// Like `k_cache`. Required.
  const plait_tensor* v_cache;
  /// `[batch, columns]`; each sequence's pages, in order. Required.
  const plait_tensor* page_table;
  /// `[batch]`; each sequence's keys, those of its query tokens included. Required.
  const plait_tensor* seq_lens;
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`. Default: "NHD".
  const char* kv_layout;
  /// `[batch + 1]` offsets of packed tokens.
  const plait_tensor* cu_seqlens;
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  const int64_t* max_query_len;
  /// int32 `[...]`. Bit j says whether the token sees its sequence's query token j. A packed
  /// sequence of more than 32 tokens ignores it, and is causal.
  const plait_tensor* draft_mask;
  /// Of the logits. By default `head_dim ** -0.5`.
  const double* softmax_scale;
  /// Of `q`. Default: 1.0.
  plait_scale q_scale;
  /// Of `k_cache`. Default: 1.0.
  plait_scale k_scale;
  /// Of `v_cache`. Default: 1.0.
  plait_scale v_scale;
  /// Of `out`, so the result is divided by it. Default: 1.0.
  plait_scale out_scale;
  /// `[heads]`; a logit that joins each row's denominator.
  const plait_tensor* sinks;
  /// The most keys that a token sees, its own included.
  const int64_t* sliding_window;
  /// Turns each key's logit x into `soft_cap * tanh(x / soft_cap)`.
  const double* soft_cap;
  /// Shaped like `q`, in any of its three dtypes, and may be `q`. By default in the dtype of `q`,
  /// or in bf16 for fp8. Required. Written.
  const plait_tensor* out;
  /// float32 `[..., heads]`; receives the natural log of each row's denominator. Written.
  const plait_tensor* lse;
  /// "auto", "hopper" or "portable". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
} plait_paged_attention_args;

plait_status plait_paged_attention_init(plait_paged_attention_args* args, size_t struct_size);
/// Causal attention of each sequence's last tokens over its cache.
///
/// Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
/// must be in the cache already; see `append_kv`.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
/// value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
/// `[batch, kv_heads]`.
plait_status plait_paged_attention(const plait_paged_attention_args* args, void* stream);
plait_status plait_paged_attention_explain(const plait_paged_attention_args* args,
                                           const char* target, plait_plan* plan);
plait_status plait_paged_attention_precompile(const plait_paged_attention_args* args,
                                              const char* target, int64_t* kernels);

typedef struct plait_append_kv_args {
  uint64_t struct_size;
  /// `[..., kv_heads, head_dim]` in bf16 or fp16, with a query's leading axes. Required.
  const plait_tensor* k;
  /// Like `k`. Required.
  const plait_tensor* v;
  /// As for `paged_attention`; updated in place. Required. Written.
  const plait_tensor* k_cache;
  /// Like `k_cache`. Required. Written.
  const plait_tensor* v_cache;
  /// `[batch, columns]`.
  const plait_tensor* page_table;
  /// `[batch]`, the new tokens included.
  const plait_tensor* seq_lens;
  /// `[batch + 1]` offsets of packed tokens.
  const plait_tensor* cu_seqlens;
  /// `[...]`; each token's `page * page_size + place in the page`.
  const plait_tensor* slot_mapping;
  /// A token with this slot, or one outside the cache, is skipped. Default: -1.
  int64_t pad_slot_id;
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`. Default: "NHD".
  const char* kv_layout;
  /// What `k` is divided by: a number, or a float32 tensor that broadcasts to `[kv_heads]`. 8-bit
  /// caches saturate. Default: 1.0.
  plait_scale k_scale;
  /// Likewise, for `v`. Default: 1.0.
  plait_scale v_scale;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
} plait_append_kv_args;

plait_status plait_append_kv_init(plait_append_kv_args* args, size_t struct_size);
/// Writes new tokens' keys and values into their pages, rounded to the cache's dtype.
///
/// Say where either with the `page_table`, `seq_lens` and `cu_seqlens` of the `paged_attention`
/// call that follows, or with `slot_mapping`.
plait_status plait_append_kv(const plait_append_kv_args* args, void* stream);
plait_status plait_append_kv_explain(const plait_append_kv_args* args, const char* target,
                                     plait_plan* plan);
plait_status plait_append_kv_precompile(const plait_append_kv_args* args, const char* target,
                                        int64_t* kernels);

typedef struct plait_select_runs_args {
  uint64_t struct_size;
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3; the indexer's queries. Required.
  const plait_tensor* q;
  /// `[pages, page_size, head_dim]` in the dtype of `q`; a key for each run. Required.
  const plait_tensor* k_cache;
  /// `[batch, columns]`; each sequence's pages, in order. Required.
  const plait_tensor* page_table;
  /// `[batch]`; each sequence's tokens, its query tokens included. Required.
  const plait_tensor* seq_lens;
  /// The tokens in a run, from 1 to 64. Required.
  int64_t run_length;
  /// The most runs that a query gets. Required.
  int64_t top_k;
  /// `[batch + 1]` offsets of packed tokens.
  const plait_tensor* cu_seqlens;
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  const int64_t* max_query_len;
  /// `[...]`; the last token that each query may see, or -1 for none. By default the queries are
  /// their sequence's last tokens.
  const plait_tensor* positions;
  /// int32 `[..., top_k]`; receives the runs in ascending order, and then -1. Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// "auto" or "portable". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_select_runs_args;

plait_status plait_select_runs_init(plait_select_runs_args* args, size_t struct_size);
/// Picks the runs of tokens that each query is to attend to in `sparse_attention`.
///
/// A run's score is the sum over heads of `relu(q . k)`, with the run's pooled key. A query gets
/// the `top_k` best of the complete runs up to its position. Of equal scores, the earlier run wins.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`.
plait_status plait_select_runs(const plait_select_runs_args* args, void* stream);
plait_status plait_select_runs_explain(const plait_select_runs_args* args, const char* target,
                                       plait_plan* plan);
plait_status plait_select_runs_precompile(const plait_select_runs_args* args, const char* target,
                                          int64_t* kernels);

typedef struct plait_sparse_attention_args {
  uint64_t struct_size;
  /// `[..., heads, head_dim]` in bf16, fp16 or fp8 e4m3. Required.
  const plait_tensor* q;
  /// `[pages, page_size, kv_heads, head_dim]` in bf16, fp16, fp8 e4m3 or int8. Required.
  const plait_tensor* k_cache;
  /// Like `k_cache`, with a last axis of `value_dim`. Required.
  const plait_tensor* v_cache;
  /// `[batch, columns]`; each sequence's pages, in order. Required.
  const plait_tensor* page_table;
  /// `[batch]`; each sequence's tokens, its query tokens included. Required.
  const plait_tensor* seq_lens;
  /// `[..., top_k]`, in any order. Run r starts at token `r * run_length`. One that is negative,
  /// repeated or past the query's position adds nothing. Required.
  const plait_tensor* runs;
  /// The tokens in a run, from 1 to 64. Required.
  int64_t run_length;
  /// Shaped like `out`, in bf16 or fp16. The result is multiplied by its sigmoid.
  const plait_tensor* gate;
  /// "NHD", or "HND" for caches of `[pages, kv_heads, page_size, head_dim]`. Default: "NHD".
  const char* kv_layout;
  /// `[batch + 1]` offsets of packed tokens.
  const plait_tensor* cu_seqlens;
  /// With `cu_seqlens`, the most tokens that a sequence has. It only picks the fastest kernel. By
  /// default, what is left if all other sequences have one token.
  const int64_t* max_query_len;
  /// `[...]`; the last token that each query may see, or -1 for none. By default the queries are
  /// their sequence's last tokens.
  const plait_tensor* positions;
  /// Of the logits. By default `head_dim ** -0.5`.
  const double* softmax_scale;
  /// Of `q`. Default: 1.0.
  plait_scale q_scale;
  /// Of `k_cache`. Default: 1.0.
  plait_scale k_scale;
  /// Of `v_cache`. Default: 1.0.
  plait_scale v_scale;
  /// `[..., heads, value_dim]` in bf16 or fp16. By default in the dtype of `q`, or in bf16 for fp8.
  /// Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// "auto", "hopper" or "portable". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_sparse_attention_args;

plait_status plait_sparse_attention_init(plait_sparse_attention_args* args, size_t struct_size);
/// Attention of each query over its own runs of a paged cache, and its unfinished last run.
///
/// Decodes, draft tokens and prefill chunks can share a call. The query tokens' own keys and values
/// must be in the cache already; see `append_kv`.
///
/// Below, `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. A scale is what a stored
/// value is multiplied by to give the real one: a number, or a float32 tensor that broadcasts to
/// `[batch, kv_heads]`.
plait_status plait_sparse_attention(const plait_sparse_attention_args* args, void* stream);
plait_status plait_sparse_attention_explain(const plait_sparse_attention_args* args,
                                            const char* target, plait_plan* plan);
plait_status plait_sparse_attention_precompile(const plait_sparse_attention_args* args,
                                               const char* target, int64_t* kernels);

typedef struct plait_reset_states_args {
  uint64_t struct_size;
  /// `[slots, ...]`, of any dtype and strides. Written.
  const plait_tensor* ssm_states;
  /// Likewise. One of the two may be absent. Written.
  const plait_tensor* conv_states;
  /// `[requests]` slots, int32 or int64. Required.
  const plait_tensor* state_indices;
  /// `[requests]` flags; a request whose flag is set keeps its slots. Required.
  const plait_tensor* has_initial_states;
  /// This slot is skipped, like any outside a pool. Default: -1.
  int64_t pad_slot_id;
  /// That of `ssm_states`. Those slots' logs are emptied. Written.
  const plait_tensor* log;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_reset_states_args;

plait_status plait_reset_states_init(plait_reset_states_args* args, size_t struct_size);
/// Zeroes the pools' slots of each request that has no initial state, in one launch.
plait_status plait_reset_states(const plait_reset_states_args* args, void* stream);
plait_status plait_reset_states_explain(const plait_reset_states_args* args, const char* target,
                                        plait_plan* plan);
plait_status plait_reset_states_precompile(const plait_reset_states_args* args, const char* target,
                                           int64_t* kernels);

typedef struct plait_copy_states_args {
  uint64_t struct_size;
  /// Each `[slots, ...]`, of any dtype and strides. Written.
  plait_tensors pools;
  /// `[requests]` or `[requests, columns]` slots. Required.
  const plait_tensor* src_indices;
  /// `[requests]` slots. None may be a slot that another request reads. Required.
  const plait_tensor* dst_indices;
  /// Each `[slots, ..., window]`. They read column 0 of `src_indices`. Written.
  plait_tensors conv_pools;
  /// For each of `pools`, another pool to read instead.
  plait_tensors sources;
  /// Those of `pools`. Each counts as two. Written.
  plait_tensors logs;
  /// `[requests]`. `pools` read column `count - 1`, and `conv_pools` drop the first `count - 1`
  /// steps of the window. `logs` keep that many drafts.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// With those and `conv_pools`, the number of past inputs in a window.
  const int64_t* conv_history;
  /// This slot is skipped, like any outside a pool. Default: -1.
  int64_t pad_slot_id;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_copy_states_args;

plait_status plait_copy_states_init(plait_copy_states_args* args, size_t struct_size);
/// Copies each request's source slot to its destination in up to 12 pools, in one launch.
///
/// A destination keeps its old log unless that is in `logs`. With `sources`, empty it with
/// `reset_states` first. A copy with `num_accepted_tokens` spends the count, so the destination's
/// next step takes 1.
plait_status plait_copy_states(const plait_copy_states_args* args, void* stream);
plait_status plait_copy_states_explain(const plait_copy_states_args* args, const char* target,
                                       plait_plan* plan);
plait_status plait_copy_states_precompile(const plait_copy_states_args* args, const char* target,
                                          int64_t* kernels);

typedef struct plait_flush_args {
  uint64_t struct_size;
  /// `[slots, heads, head_dim, dstate]`. Required. Written.
  const plait_tensor* state;
  /// That of `state`. Required. Written.
  const plait_tensor* log;
  /// `[requests]` slots. Required.
  const plait_tensor* state_batch_indices;
  /// This slot is skipped, like any outside a pool. Default: -1.
  int64_t pad_slot_id;
  /// `[requests]`, as for the slots' next step.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// `[slots, heads, head_dim]`; multiplies the rows of an int16 or int8 state. Written.
  const plait_tensor* state_scale;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  const plait_tensor* rand_seed;
  /// Of the generator for that. Default: 10.
  int64_t philox_rounds;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_flush_args;

plait_status plait_flush_init(plait_flush_args* args, size_t struct_size);
/// Folds those slots' logs into their states, which are then ordinary, and empties the logs.
///
/// It moves no convolution window. After drafts, give the next step the same count; or before a
/// prefill, `copy_states` each slot of `conv_pools` onto itself with that count. For one call over
/// many layers, stack them as more heads and groups, or as more slots.
plait_status plait_flush(const plait_flush_args* args, void* stream);
plait_status plait_flush_explain(const plait_flush_args* args, const char* target,
                                 plait_plan* plan);
plait_status plait_flush_precompile(const plait_flush_args* args, const char* target,
                                    int64_t* kernels);

typedef struct plait_layer_step_args {
  uint64_t struct_size;
  /// Required.
  const plait_layer* layer;
  /// One that holds this layer's slots. Required.
  const plait_pool* pool;
  /// `[..., width]`. Required.
  const plait_tensor* projection;
  /// `[..., heads * head_dim]`, if the gate is not in the projection.
  const plait_tensor* z;
  /// For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.
  const plait_tensor* ba;
  /// Otherwise for the delta rule, `[..., heads]`.
  const plait_tensor* b;
  /// Likewise; for KDA, `[..., heads * key_dim]`.
  const plait_tensor* a;
  /// `[batch]`; each sequence's slot. By default sequence i has slot i. A pad outputs zeros.
  const plait_tensor* state_batch_indices;
  /// `[batch + 1]` offsets of packed sequences. Rows past `max_tokens` of one are zero.
  const plait_tensor* cu_seqlens;
  /// `[batch, T]`; the earlier token whose state each token continues.
  const plait_tensor* retrieve_parent_token;
  /// `[..., heads * head_dim]`. Required. Written.
  const plait_tensor* out;
  /// "auto", "cluster" or "split". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
  /// With `enable_pdl`, reads the indices, the weights and the slots before that kernel ends. No
  /// kernel that may still be running may write those. Default: 0.
  plait_flag early_state_load;
} plait_layer_step_args;

plait_status plait_layer_step_init(plait_layer_step_args* args, size_t struct_size);
/// One token of each sequence, or its drafts: the convolution, recurrence, gate and norm.
///
/// `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. The slot keeps the last token
/// and its ancestors, so in a chain all, unless the pool is then told which to accept.
plait_status plait_layer_step(const plait_layer_step_args* args, void* stream);
plait_status plait_layer_step_explain(const plait_layer_step_args* args, const char* target,
                                      plait_plan* plan);
plait_status plait_layer_step_precompile(const plait_layer_step_args* args, const char* target,
                                         int64_t* kernels);

typedef struct plait_layer_prefill_args {
  uint64_t struct_size;
  /// Required.
  const plait_layer* layer;
  /// One that holds this layer's slots. Without, sequences start from zero and nothing is kept.
  const plait_pool* pool;
  /// `[..., width]`. Required.
  const plait_tensor* projection;
  /// `[..., heads * head_dim]`, if the gate is not in the projection.
  const plait_tensor* z;
  /// For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.
  const plait_tensor* ba;
  /// Otherwise for the delta rule, `[..., heads]`.
  const plait_tensor* b;
  /// Likewise; for KDA, `[..., heads * key_dim]`.
  const plait_tensor* a;
  /// `[batch]`; each sequence's slot. By default sequence i has slot i. A pad outputs zeros.
  const plait_tensor* state_batch_indices;
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  const plait_tensor* query_start_loc;
  /// With `query_start_loc`, the most tokens that a sequence has. It only decides whether long ones
  /// are cut along time, so a wrong value costs speed alone.
  const int64_t* max_query_len;
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  const plait_tensor* has_initial_state;
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  const plait_tensor* checkpoint_offsets;
  /// Shaped like `checkpoint_offsets`; the slot for each.
  const plait_tensor* checkpoint_indices;
  /// `[..., heads * head_dim]`. Required. Written.
  const plait_tensor* out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Written.
  const plait_tensor* workspace;
  /// "auto", "wgmma", "mma" or "sequential". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_layer_prefill_args;

plait_status plait_layer_prefill_init(plait_layer_prefill_args* args, size_t struct_size);
/// The same for packed sequences of any length. It leaves their slots settled.
///
/// `...` is `tokens`. A checkpoint is a whole slot, from which a request can go on.
plait_status plait_layer_prefill(const plait_layer_prefill_args* args, void* stream);
plait_status plait_layer_prefill_explain(const plait_layer_prefill_args* args, const char* target,
                                         plait_plan* plan);
plait_status plait_layer_prefill_precompile(const plait_layer_prefill_args* args,
                                            const char* target, int64_t* kernels);

typedef struct plait_pool_accept_args {
  uint64_t struct_size;
  /// Required.
  const plait_pool* pool;
  /// `[requests]` slots. Required.
  const plait_tensor* state_batch_indices;
  /// `[requests]`; each is clamped to between 1 and the drafts. Required.
  const plait_tensor* num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  const plait_tensor* accepted_token_indices;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_pool_accept_args;

plait_status plait_pool_accept_init(plait_pool_accept_args* args, size_t struct_size);
/// Keeps some of the drafts of those slots' last step, and drops the rest.
///
/// A slot has drafts from a step until it is next accepted, stepped, prefilled, settled or cleared.
/// One that has none stays as it is.
plait_status plait_pool_accept(const plait_pool_accept_args* args, void* stream);
plait_status plait_pool_accept_explain(const plait_pool_accept_args* args, const char* target,
                                       plait_plan* plan);
plait_status plait_pool_accept_precompile(const plait_pool_accept_args* args, const char* target,
                                          int64_t* kernels);

typedef struct plait_pool_copy_args {
  uint64_t struct_size;
  /// Required.
  const plait_pool* pool;
  /// `[requests]` slots. Required.
  const plait_tensor* state_batch_indices;
  /// `[requests]` slots, none of which another one reads. Required.
  const plait_tensor* dst_state_batch_indices;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_pool_copy_args;

plait_status plait_pool_copy_init(plait_pool_copy_args* args, size_t struct_size);
/// Makes other slots the same as those, with their drafts. Several may copy one slot.
plait_status plait_pool_copy(const plait_pool_copy_args* args, void* stream);
plait_status plait_pool_copy_explain(const plait_pool_copy_args* args, const char* target,
                                     plait_plan* plan);
plait_status plait_pool_copy_precompile(const plait_pool_copy_args* args, const char* target,
                                        int64_t* kernels);

typedef struct plait_pool_clear_args {
  uint64_t struct_size;
  /// Required.
  const plait_pool* pool;
  /// `[requests]` slots. Required.
  const plait_tensor* state_batch_indices;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_pool_clear_args;

plait_status plait_pool_clear_init(plait_pool_clear_args* args, size_t struct_size);
/// Makes those slots what they are before a request's first token.
plait_status plait_pool_clear(const plait_pool_clear_args* args, void* stream);
plait_status plait_pool_clear_explain(const plait_pool_clear_args* args, const char* target,
                                      plait_plan* plan);
plait_status plait_pool_clear_precompile(const plait_pool_clear_args* args, const char* target,
                                         int64_t* kernels);

typedef struct plait_pool_settle_args {
  uint64_t struct_size;
  /// Required.
  const plait_pool* pool;
  /// `[requests]` slots. Required.
  const plait_tensor* state_batch_indices;
  /// A pool with as many layers, of the same kind and size.
  const plait_pool* into;
  /// `[requests]` slots of `into`. By default request i has slot i.
  const plait_tensor* dst_state_batch_indices;
  /// "auto" or "simple". Default: "auto".
  const char* algorithm;
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later). Default: 0.
  plait_flag enable_pdl;
} plait_pool_settle_args;

plait_status plait_pool_settle_init(plait_pool_settle_args* args, size_t struct_size);
/// Makes the states and convolution states of those slots ordinary, and empties their logs.
///
/// With `into`, it leaves those slots as they are, and puts the result in another pool's, which may
/// have another format.
plait_status plait_pool_settle(const plait_pool_settle_args* args, void* stream);
plait_status plait_pool_settle_explain(const plait_pool_settle_args* args, const char* target,
                                       plait_plan* plan);
plait_status plait_pool_settle_precompile(const plait_pool_settle_args* args, const char* target,
                                          int64_t* kernels);

// NOLINTEND(modernize-use-using)
