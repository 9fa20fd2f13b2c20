// Written by `python -m api` from api/operations. Edit those, not this.
#include "c_api/entry.h"

namespace plait::c_api {

// NOLINTBEGIN(readability-static-accessed-through-instance): some of a Reader's
// overloads are static.

static void set_defaults(plait_mamba2_layer_args& args) {
  args.conv_activation = "silu";
  args.norm_eps = 1e-06;
  args.gate_activation = "silu";
  args.dt_softplus = 1;
}

static void read(Reader& in, const plait_mamba2_layer_args& from, Mamba2LayerArgs& to) {
  in.read("conv_weight", from.conv_weight, to.options.conv_weight);
  in.read("conv_bias", from.conv_bias, to.options.conv_bias);
  in.read("conv_activation", from.conv_activation, to.options.conv_activation);
  in.read("norm_weight", from.norm_weight, to.options.norm_weight);
  in.read("norm_eps", from.norm_eps, to.options.norm_eps);
  in.read("gate_activation", from.gate_activation, to.options.gate_activation);
  in.read("norm_before_gate", from.norm_before_gate, to.options.norm_before_gate);
  in.read("dtype", from.dtype, to.options.dtype);
  in.read("A", from.A, to.A);
  in.read("head_dim", from.head_dim, to.head_dim);
  in.read("dstate", from.dstate, to.dstate);
  in.read("D", from.D, to.D);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("dt_softplus", from.dt_softplus, to.dt_softplus);
  in.read("dt_limit", from.dt_limit, to.dt_limit);
  in.read("norm_group_size", from.norm_group_size, to.norm_group_size);
}

PLAIT_C_CONSTRUCTOR(mamba2_layer, Mamba2LayerArgs, plait_layer)

static void set_defaults(plait_gated_delta_net_layer_args& args) {
  args.conv_activation = "silu";
  args.norm_eps = 1e-06;
  args.gate_activation = "silu";
  args.beta_scale = 1.0;
  args.use_qk_l2norm = 1;
  args.interleaved = 0;
}

static void read(Reader& in, const plait_gated_delta_net_layer_args& from,
                 GatedDeltaNetLayerArgs& to) {
  in.read("conv_weight", from.conv_weight, to.options.conv_weight);
  in.read("conv_bias", from.conv_bias, to.options.conv_bias);
  in.read("conv_activation", from.conv_activation, to.options.conv_activation);
  in.read("norm_weight", from.norm_weight, to.options.norm_weight);
  in.read("norm_eps", from.norm_eps, to.options.norm_eps);
  in.read("gate_activation", from.gate_activation, to.options.gate_activation);
  in.read("norm_before_gate", from.norm_before_gate, to.options.norm_before_gate);
  in.read("dtype", from.dtype, to.options.dtype);
  in.read("A_log", from.A_log, to.A_log);
  in.read("key_dim", from.key_dim, to.key_dim);
  in.read("value_dim", from.value_dim, to.value_dim);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("beta_scale", from.beta_scale, to.beta_scale);
  in.read("scale", from.scale, to.scale);
  in.read("use_qk_l2norm", from.use_qk_l2norm, to.use_qk_l2norm);
  in.read("interleaved", from.interleaved, to.interleaved);
}

PLAIT_C_CONSTRUCTOR(gated_delta_net_layer, GatedDeltaNetLayerArgs, plait_layer)

static void set_defaults(plait_kda_layer_args& args) {
  args.conv_activation = "silu";
  args.norm_eps = 1e-06;
  args.gate_activation = "silu";
  args.beta_scale = 1.0;
  args.use_qk_l2norm = 1;
}

static void read(Reader& in, const plait_kda_layer_args& from, KdaLayerArgs& to) {
  in.read("conv_weight", from.conv_weight, to.options.conv_weight);
  in.read("conv_bias", from.conv_bias, to.options.conv_bias);
  in.read("conv_activation", from.conv_activation, to.options.conv_activation);
  in.read("norm_weight", from.norm_weight, to.options.norm_weight);
  in.read("norm_eps", from.norm_eps, to.options.norm_eps);
  in.read("gate_activation", from.gate_activation, to.options.gate_activation);
  in.read("norm_before_gate", from.norm_before_gate, to.options.norm_before_gate);
  in.read("dtype", from.dtype, to.options.dtype);
  in.read("A_log", from.A_log, to.A_log);
  in.read("key_dim", from.key_dim, to.key_dim);
  in.read("value_dim", from.value_dim, to.value_dim);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("beta_scale", from.beta_scale, to.beta_scale);
  in.read("scale", from.scale, to.scale);
  in.read("use_qk_l2norm", from.use_qk_l2norm, to.use_qk_l2norm);
  in.read("lower_bound", from.lower_bound, to.lower_bound);
}

PLAIT_C_CONSTRUCTOR(kda_layer, KdaLayerArgs, plait_layer)

static void set_defaults(plait_pool_args& args) {
  args.max_tokens = 1;
  args.log_length = 16;
  args.pad_slot_id = -1;
  args.philox_rounds = 10;
}

static void read(Reader& in, const plait_pool_args& from, PoolArgs& to) {
  in.read("layers", from.layers, to.layers);
  in.read("slots", from.slots, to.slots);
  in.read("state_format", from.state_format, to.state_format);
  in.read("max_tokens", from.max_tokens, to.max_tokens);
  in.read("log_length", from.log_length, to.log_length);
  in.read("states", from.states, to.states);
  in.read("conv_states", from.conv_states, to.conv_states);
  in.read("logs", from.logs, to.logs);
  in.read("state_scales", from.state_scales, to.state_scales);
  in.read("conv_history", from.conv_history, to.conv_history);
  in.read("pad_slot_id", from.pad_slot_id, to.pad_slot_id);
  in.read("rand_seed", from.rand_seed, to.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.philox_rounds);
}

PLAIT_C_CONSTRUCTOR(pool, PoolArgs, plait_pool)

static void set_defaults(plait_causal_conv1d_update_args& args) {
  args.pad_slot_id = -1;
  args.disable_state_update = 0;
  args.cache_steps = 0;
  args.enable_pdl = 0;
  args.early_state_load = 0;
  args.algorithm = "auto";
}

static void read(Reader& in, const plait_causal_conv1d_update_args& from,
                 CausalConv1dUpdateArgs& to) {
  in.read("x", from.x, to.x);
  in.read("conv_state", from.conv_state, to.conv_state);
  in.read("weight", from.weight, to.filter.weight);
  in.read("bias", from.bias, to.filter.bias);
  in.read("activation", from.activation, to.filter.activation);
  in.read("history", from.history, to.filter.history);
  in.read("out", from.out, to.out);
  in.read("state_batch_indices", from.state_batch_indices, to.step.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.step.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.step.pad_slot_id);
  in.read("disable_state_update", from.disable_state_update, to.step.disable_state_update);
  in.read("cu_seqlens", from.cu_seqlens, to.step.cu_seqlens);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.step.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.step.accepted_token_indices);
  in.read("intermediate_states_buffer", from.intermediate_states_buffer,
          to.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", from.intermediate_state_indices,
          to.step.intermediate_state_indices);
  in.read("cache_steps", from.cache_steps, to.step.cache_steps);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.step.retrieve_parent_token);
  in.read("enable_pdl", from.enable_pdl, to.step.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.step.early_state_load);
  in.read("algorithm", from.algorithm, to.algorithm);
}

PLAIT_C_OPERATION(causal_conv1d_update, CausalConv1dUpdateArgs)

static void set_defaults(plait_causal_conv1d_prefill_args& args) {
  args.pad_slot_id = -1;
  args.enable_pdl = 0;
  args.algorithm = "auto";
}

static void read(Reader& in, const plait_causal_conv1d_prefill_args& from,
                 CausalConv1dPrefillArgs& to) {
  in.read("x", from.x, to.x);
  in.read("weight", from.weight, to.filter.weight);
  in.read("bias", from.bias, to.filter.bias);
  in.read("activation", from.activation, to.filter.activation);
  in.read("history", from.history, to.filter.history);
  in.read("query_start_loc", from.query_start_loc, to.prefill.query_start_loc);
  in.read("initial_states", from.initial_states, to.prefill.initial_states);
  in.read("has_initial_state", from.has_initial_state, to.prefill.has_initial_state);
  in.read("final_states", from.final_states, to.prefill.final_states);
  in.read("state_batch_indices", from.state_batch_indices, to.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices,
          to.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.prefill.pad_slot_id);
  in.read("checkpoint_offsets", from.checkpoint_offsets, to.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", from.checkpoint_indices, to.prefill.checkpoint_indices);
  in.read("checkpoint_states", from.checkpoint_states, to.prefill.checkpoint_states);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("enable_pdl", from.enable_pdl, to.prefill.enable_pdl);
  in.read("algorithm", from.algorithm, to.algorithm);
}

PLAIT_C_OPERATION(causal_conv1d_prefill, CausalConv1dPrefillArgs)

static void set_defaults(plait_gated_rms_norm_args& args) {
  args.eps = 1e-06;
  args.activation = "silu";
  args.norm_before_gate = 0;
  args.enable_pdl = 0;
  args.algorithm = "auto";
}

static void read(Reader& in, const plait_gated_rms_norm_args& from, GatedRmsNormArgs& to) {
  in.read("x", from.x, to.x);
  in.read("weight", from.weight, to.weight);
  in.read("z", from.z, to.z);
  in.read("group_size", from.group_size, to.group_size);
  in.read("eps", from.eps, to.eps);
  in.read("activation", from.activation, to.activation);
  in.read("norm_before_gate", from.norm_before_gate, to.norm_before_gate);
  in.read("out", from.out, to.out);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
  in.read("algorithm", from.algorithm, to.algorithm);
}

PLAIT_C_OPERATION(gated_rms_norm, GatedRmsNormArgs)

static void set_defaults(plait_selective_state_update_args& args) {
  args.dt_softplus = 0;
  args.pad_slot_id = -1;
  args.disable_state_update = 0;
  args.cache_steps = 0;
  args.enable_pdl = 0;
  args.early_state_load = 0;
  args.philox_rounds = 10;
  args.algorithm = "auto";
  args.pad_reads_zero = 0;
}

static void read(Reader& in, const plait_selective_state_update_args& from,
                 SelectiveStateUpdateArgs& to) {
  in.read("state", from.state, to.state);
  in.read("x", from.x, to.x);
  in.read("dt", from.dt, to.dt);
  in.read("A", from.A, to.A);
  in.read("B", from.B, to.B);
  in.read("C", from.C, to.C);
  in.read("D", from.D, to.D);
  in.read("z", from.z, to.z);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("dt_softplus", from.dt_softplus, to.dt_softplus);
  in.read("dt_limit", from.dt_limit, to.dt_limit);
  in.read("out", from.out, to.out);
  in.read("state_batch_indices", from.state_batch_indices, to.step.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.step.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.step.pad_slot_id);
  in.read("disable_state_update", from.disable_state_update, to.step.disable_state_update);
  in.read("cu_seqlens", from.cu_seqlens, to.step.cu_seqlens);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.step.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.step.accepted_token_indices);
  in.read("intermediate_states_buffer", from.intermediate_states_buffer,
          to.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", from.intermediate_state_indices,
          to.step.intermediate_state_indices);
  in.read("cache_steps", from.cache_steps, to.step.cache_steps);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.step.retrieve_parent_token);
  in.read("enable_pdl", from.enable_pdl, to.step.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.step.early_state_load);
  in.read("log", from.log, to.storage.log);
  in.read("state_scale", from.state_scale, to.storage.state_scale);
  in.read("intermediate_state_scales", from.intermediate_state_scales,
          to.storage.intermediate_state_scales);
  in.read("rand_seed", from.rand_seed, to.storage.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.storage.philox_rounds);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("pad_reads_zero", from.pad_reads_zero, to.pad_reads_zero);
}

PLAIT_C_OPERATION(selective_state_update, SelectiveStateUpdateArgs)

static void set_defaults(plait_mamba2_layer_step_args& args) {
  args.conv_activation = "silu";
  args.norm_eps = 1e-06;
  args.gate_activation = "silu";
  args.norm_before_gate = 0;
  args.pad_slot_id = -1;
  args.disable_state_update = 0;
  args.cache_steps = 0;
  args.enable_pdl = 0;
  args.early_state_load = 0;
  args.philox_rounds = 10;
  args.algorithm = "auto";
  args.dt_softplus = 0;
}

static void read(Reader& in, const plait_mamba2_layer_step_args& from, Mamba2LayerStepArgs& to) {
  in.read("state", from.state, to.state);
  in.read("conv_state", from.conv_state, to.conv_state);
  in.read("projection", from.projection, to.projection);
  in.read("conv_weight", from.conv_weight, to.conv.weight);
  in.read("conv_bias", from.conv_bias, to.conv.bias);
  in.read("conv_activation", from.conv_activation, to.conv.activation);
  in.read("conv_history", from.conv_history, to.conv.history);
  in.read("norm_weight", from.norm_weight, to.norm.weight);
  in.read("norm_eps", from.norm_eps, to.norm.eps);
  in.read("gate_activation", from.gate_activation, to.norm.gate_activation);
  in.read("norm_before_gate", from.norm_before_gate, to.norm.before_gate);
  in.read("out", from.out, to.out);
  in.read("state_batch_indices", from.state_batch_indices, to.step.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.step.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.step.pad_slot_id);
  in.read("disable_state_update", from.disable_state_update, to.step.disable_state_update);
  in.read("cu_seqlens", from.cu_seqlens, to.step.cu_seqlens);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.step.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.step.accepted_token_indices);
  in.read("intermediate_states_buffer", from.intermediate_states_buffer,
          to.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", from.intermediate_state_indices,
          to.step.intermediate_state_indices);
  in.read("cache_steps", from.cache_steps, to.step.cache_steps);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.step.retrieve_parent_token);
  in.read("enable_pdl", from.enable_pdl, to.step.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.step.early_state_load);
  in.read("log", from.log, to.storage.log);
  in.read("state_scale", from.state_scale, to.storage.state_scale);
  in.read("intermediate_state_scales", from.intermediate_state_scales,
          to.storage.intermediate_state_scales);
  in.read("rand_seed", from.rand_seed, to.storage.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.storage.philox_rounds);
  in.read("intermediate_conv_windows", from.intermediate_conv_windows,
          to.intermediate_conv_windows);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("A", from.A, to.A);
  in.read("D", from.D, to.D);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("dt_softplus", from.dt_softplus, to.dt_softplus);
  in.read("dt_limit", from.dt_limit, to.dt_limit);
  in.read("norm_group_size", from.norm_group_size, to.norm_group_size);
  in.read("z", from.z, to.z);
}

PLAIT_C_OPERATION(mamba2_layer_step, Mamba2LayerStepArgs)

static void set_defaults(plait_ssd_prefill_args& args) {
  args.dt_softplus = 0;
  args.pad_slot_id = -1;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_ssd_prefill_args& from, SsdPrefillArgs& to) {
  in.read("x", from.x, to.x);
  in.read("dt", from.dt, to.dt);
  in.read("A", from.A, to.A);
  in.read("B", from.B, to.B);
  in.read("C", from.C, to.C);
  in.read("D", from.D, to.D);
  in.read("z", from.z, to.z);
  in.read("dt_bias", from.dt_bias, to.dt_bias);
  in.read("dt_softplus", from.dt_softplus, to.dt_softplus);
  in.read("dt_limit", from.dt_limit, to.dt_limit);
  in.read("query_start_loc", from.query_start_loc, to.prefill.query_start_loc);
  in.read("initial_states", from.initial_states, to.prefill.initial_states);
  in.read("has_initial_state", from.has_initial_state, to.prefill.has_initial_state);
  in.read("final_states", from.final_states, to.prefill.final_states);
  in.read("state_batch_indices", from.state_batch_indices, to.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices,
          to.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.prefill.pad_slot_id);
  in.read("checkpoint_offsets", from.checkpoint_offsets, to.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", from.checkpoint_indices, to.prefill.checkpoint_indices);
  in.read("checkpoint_states", from.checkpoint_states, to.prefill.checkpoint_states);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.prefill.enable_pdl);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
}

PLAIT_C_OPERATION(ssd_prefill, SsdPrefillArgs)

static void set_defaults(plait_gated_delta_rule_update_args& args) {
  args.beta_scale = 1.0;
  args.use_qk_l2norm = 0;
  args.pad_slot_id = -1;
  args.disable_state_update = 0;
  args.cache_steps = 0;
  args.enable_pdl = 0;
  args.early_state_load = 0;
  args.philox_rounds = 10;
  args.algorithm = "auto";
}

static void read(Reader& in, const plait_gated_delta_rule_update_args& from,
                 GatedDeltaRuleUpdateArgs& to) {
  in.read("state", from.state, to.state);
  in.read("q", from.q, to.q);
  in.read("k", from.k, to.k);
  in.read("v", from.v, to.v);
  in.read("alpha", from.alpha, to.gates.alpha);
  in.read("log_alpha", from.log_alpha, to.gates.log_alpha);
  in.read("a", from.a, to.gates.a);
  in.read("A_log", from.A_log, to.gates.A_log);
  in.read("dt_bias", from.dt_bias, to.gates.dt_bias);
  in.read("lower_bound", from.lower_bound, to.gates.lower_bound);
  in.read("beta", from.beta, to.gates.beta);
  in.read("b", from.b, to.gates.b);
  in.read("beta_scale", from.beta_scale, to.gates.beta_scale);
  in.read("scale", from.scale, to.gates.scale);
  in.read("use_qk_l2norm", from.use_qk_l2norm, to.gates.use_qk_l2norm);
  in.read("out", from.out, to.out);
  in.read("state_batch_indices", from.state_batch_indices, to.step.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.step.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.step.pad_slot_id);
  in.read("disable_state_update", from.disable_state_update, to.step.disable_state_update);
  in.read("cu_seqlens", from.cu_seqlens, to.step.cu_seqlens);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.step.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.step.accepted_token_indices);
  in.read("intermediate_states_buffer", from.intermediate_states_buffer,
          to.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", from.intermediate_state_indices,
          to.step.intermediate_state_indices);
  in.read("cache_steps", from.cache_steps, to.step.cache_steps);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.step.retrieve_parent_token);
  in.read("enable_pdl", from.enable_pdl, to.step.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.step.early_state_load);
  in.read("log", from.log, to.storage.log);
  in.read("state_scale", from.state_scale, to.storage.state_scale);
  in.read("intermediate_state_scales", from.intermediate_state_scales,
          to.storage.intermediate_state_scales);
  in.read("rand_seed", from.rand_seed, to.storage.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.storage.philox_rounds);
  in.read("algorithm", from.algorithm, to.algorithm);
}

PLAIT_C_OPERATION(gated_delta_rule_update, GatedDeltaRuleUpdateArgs)

static void set_defaults(plait_gated_delta_rule_prefill_args& args) {
  args.beta_scale = 1.0;
  args.use_qk_l2norm = 0;
  args.pad_slot_id = -1;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_gated_delta_rule_prefill_args& from,
                 GatedDeltaRulePrefillArgs& to) {
  in.read("q", from.q, to.q);
  in.read("k", from.k, to.k);
  in.read("v", from.v, to.v);
  in.read("alpha", from.alpha, to.gates.alpha);
  in.read("log_alpha", from.log_alpha, to.gates.log_alpha);
  in.read("a", from.a, to.gates.a);
  in.read("A_log", from.A_log, to.gates.A_log);
  in.read("dt_bias", from.dt_bias, to.gates.dt_bias);
  in.read("lower_bound", from.lower_bound, to.gates.lower_bound);
  in.read("beta", from.beta, to.gates.beta);
  in.read("b", from.b, to.gates.b);
  in.read("beta_scale", from.beta_scale, to.gates.beta_scale);
  in.read("scale", from.scale, to.gates.scale);
  in.read("use_qk_l2norm", from.use_qk_l2norm, to.gates.use_qk_l2norm);
  in.read("query_start_loc", from.query_start_loc, to.prefill.query_start_loc);
  in.read("initial_states", from.initial_states, to.prefill.initial_states);
  in.read("has_initial_state", from.has_initial_state, to.prefill.has_initial_state);
  in.read("final_states", from.final_states, to.prefill.final_states);
  in.read("state_batch_indices", from.state_batch_indices, to.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices,
          to.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.prefill.pad_slot_id);
  in.read("checkpoint_offsets", from.checkpoint_offsets, to.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", from.checkpoint_indices, to.prefill.checkpoint_indices);
  in.read("checkpoint_states", from.checkpoint_states, to.prefill.checkpoint_states);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.prefill.enable_pdl);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
}

PLAIT_C_OPERATION(gated_delta_rule_prefill, GatedDeltaRulePrefillArgs)

static void set_defaults(plait_gated_delta_rule_layer_step_args& args) {
  args.conv_activation = "silu";
  args.norm_eps = 1e-06;
  args.gate_activation = "silu";
  args.norm_before_gate = 1;
  args.pad_slot_id = -1;
  args.disable_state_update = 0;
  args.cache_steps = 0;
  args.enable_pdl = 0;
  args.early_state_load = 0;
  args.philox_rounds = 10;
  args.algorithm = "auto";
  args.interleaved = 0;
  args.beta_scale = 1.0;
  args.use_qk_l2norm = 0;
}

static void read(Reader& in, const plait_gated_delta_rule_layer_step_args& from,
                 GatedDeltaRuleLayerStepArgs& to) {
  in.read("state", from.state, to.state);
  in.read("conv_state", from.conv_state, to.conv_state);
  in.read("projection", from.projection, to.projection);
  in.read("conv_weight", from.conv_weight, to.conv.weight);
  in.read("conv_bias", from.conv_bias, to.conv.bias);
  in.read("conv_activation", from.conv_activation, to.conv.activation);
  in.read("conv_history", from.conv_history, to.conv.history);
  in.read("norm_weight", from.norm_weight, to.norm.weight);
  in.read("norm_eps", from.norm_eps, to.norm.eps);
  in.read("gate_activation", from.gate_activation, to.norm.gate_activation);
  in.read("norm_before_gate", from.norm_before_gate, to.norm.before_gate);
  in.read("out", from.out, to.out);
  in.read("state_batch_indices", from.state_batch_indices, to.step.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.step.dst_state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.step.pad_slot_id);
  in.read("disable_state_update", from.disable_state_update, to.step.disable_state_update);
  in.read("cu_seqlens", from.cu_seqlens, to.step.cu_seqlens);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.step.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.step.accepted_token_indices);
  in.read("intermediate_states_buffer", from.intermediate_states_buffer,
          to.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", from.intermediate_state_indices,
          to.step.intermediate_state_indices);
  in.read("cache_steps", from.cache_steps, to.step.cache_steps);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.step.retrieve_parent_token);
  in.read("enable_pdl", from.enable_pdl, to.step.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.step.early_state_load);
  in.read("log", from.log, to.storage.log);
  in.read("state_scale", from.state_scale, to.storage.state_scale);
  in.read("intermediate_state_scales", from.intermediate_state_scales,
          to.storage.intermediate_state_scales);
  in.read("rand_seed", from.rand_seed, to.storage.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.storage.philox_rounds);
  in.read("intermediate_conv_windows", from.intermediate_conv_windows,
          to.intermediate_conv_windows);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("ba", from.ba, to.ba);
  in.read("z", from.z, to.z);
  in.read("interleaved", from.interleaved, to.interleaved);
  in.read("alpha", from.alpha, to.gates.alpha);
  in.read("log_alpha", from.log_alpha, to.gates.log_alpha);
  in.read("a", from.a, to.gates.a);
  in.read("A_log", from.A_log, to.gates.A_log);
  in.read("dt_bias", from.dt_bias, to.gates.dt_bias);
  in.read("lower_bound", from.lower_bound, to.gates.lower_bound);
  in.read("beta", from.beta, to.gates.beta);
  in.read("b", from.b, to.gates.b);
  in.read("beta_scale", from.beta_scale, to.gates.beta_scale);
  in.read("scale", from.scale, to.gates.scale);
  in.read("use_qk_l2norm", from.use_qk_l2norm, to.gates.use_qk_l2norm);
}

PLAIT_C_OPERATION(gated_delta_rule_layer_step, GatedDeltaRuleLayerStepArgs)

static void set_defaults(plait_paged_attention_args& args) {
  args.kv_layout = "NHD";
  args.q_scale.number = 1.0;
  args.k_scale.number = 1.0;
  args.v_scale.number = 1.0;
  args.out_scale.number = 1.0;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_paged_attention_args& from, PagedAttentionArgs& to) {
  in.read("q", from.q, to.q);
  in.read("k_cache", from.k_cache, to.k_cache);
  in.read("v_cache", from.v_cache, to.v_cache);
  in.read("page_table", from.page_table, to.page_table);
  in.read("seq_lens", from.seq_lens, to.seq_lens);
  in.read("kv_layout", from.kv_layout, to.kv_layout);
  in.read("cu_seqlens", from.cu_seqlens, to.cu_seqlens);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
  in.read("draft_mask", from.draft_mask, to.draft_mask);
  in.read("softmax_scale", from.softmax_scale, to.softmax_scale);
  in.read("q_scale", from.q_scale, to.q_scale);
  in.read("k_scale", from.k_scale, to.k_scale);
  in.read("v_scale", from.v_scale, to.v_scale);
  in.read("out_scale", from.out_scale, to.out_scale);
  in.read("sinks", from.sinks, to.sinks);
  in.read("sliding_window", from.sliding_window, to.sliding_window);
  in.read("soft_cap", from.soft_cap, to.soft_cap);
  in.read("out", from.out, to.out);
  in.read("lse", from.lse, to.lse);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
  in.read("workspace", from.workspace, to.workspace);
}

PLAIT_C_OPERATION(paged_attention, PagedAttentionArgs)

static void set_defaults(plait_append_kv_args& args) {
  args.pad_slot_id = -1;
  args.kv_layout = "NHD";
  args.k_scale.number = 1.0;
  args.v_scale.number = 1.0;
  args.enable_pdl = 0;
  args.algorithm = "auto";
}

static void read(Reader& in, const plait_append_kv_args& from, AppendKvArgs& to) {
  in.read("k", from.k, to.k);
  in.read("v", from.v, to.v);
  in.read("k_cache", from.k_cache, to.k_cache);
  in.read("v_cache", from.v_cache, to.v_cache);
  in.read("page_table", from.page_table, to.page_table);
  in.read("seq_lens", from.seq_lens, to.seq_lens);
  in.read("cu_seqlens", from.cu_seqlens, to.cu_seqlens);
  in.read("slot_mapping", from.slot_mapping, to.slot_mapping);
  in.read("pad_slot_id", from.pad_slot_id, to.pad_slot_id);
  in.read("kv_layout", from.kv_layout, to.kv_layout);
  in.read("k_scale", from.k_scale, to.k_scale);
  in.read("v_scale", from.v_scale, to.v_scale);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
  in.read("algorithm", from.algorithm, to.algorithm);
}

PLAIT_C_OPERATION(append_kv, AppendKvArgs)

static void set_defaults(plait_select_runs_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_select_runs_args& from, SelectRunsArgs& to) {
  in.read("q", from.q, to.q);
  in.read("k_cache", from.k_cache, to.k_cache);
  in.read("page_table", from.page_table, to.page_table);
  in.read("seq_lens", from.seq_lens, to.seq_lens);
  in.read("run_length", from.run_length, to.run_length);
  in.read("top_k", from.top_k, to.top_k);
  in.read("cu_seqlens", from.cu_seqlens, to.cu_seqlens);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
  in.read("positions", from.positions, to.positions);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(select_runs, SelectRunsArgs)

static void set_defaults(plait_sparse_attention_args& args) {
  args.kv_layout = "NHD";
  args.q_scale.number = 1.0;
  args.k_scale.number = 1.0;
  args.v_scale.number = 1.0;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_sparse_attention_args& from, SparseAttentionArgs& to) {
  in.read("q", from.q, to.q);
  in.read("k_cache", from.k_cache, to.k_cache);
  in.read("v_cache", from.v_cache, to.v_cache);
  in.read("page_table", from.page_table, to.page_table);
  in.read("seq_lens", from.seq_lens, to.seq_lens);
  in.read("runs", from.runs, to.runs);
  in.read("run_length", from.run_length, to.run_length);
  in.read("gate", from.gate, to.gate);
  in.read("kv_layout", from.kv_layout, to.kv_layout);
  in.read("cu_seqlens", from.cu_seqlens, to.cu_seqlens);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
  in.read("positions", from.positions, to.positions);
  in.read("softmax_scale", from.softmax_scale, to.softmax_scale);
  in.read("q_scale", from.q_scale, to.q_scale);
  in.read("k_scale", from.k_scale, to.k_scale);
  in.read("v_scale", from.v_scale, to.v_scale);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(sparse_attention, SparseAttentionArgs)

static void set_defaults(plait_reset_states_args& args) {
  args.pad_slot_id = -1;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_reset_states_args& from, ResetStatesArgs& to) {
  in.read("ssm_states", from.ssm_states, to.ssm_states);
  in.read("conv_states", from.conv_states, to.conv_states);
  in.read("state_indices", from.state_indices, to.state_indices);
  in.read("has_initial_states", from.has_initial_states, to.has_initial_states);
  in.read("pad_slot_id", from.pad_slot_id, to.pad_slot_id);
  in.read("log", from.log, to.log);
  in.read("state_scale", from.state_scale, to.state_scale);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(reset_states, ResetStatesArgs)

static void set_defaults(plait_copy_states_args& args) {
  args.pad_slot_id = -1;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_copy_states_args& from, CopyStatesArgs& to) {
  in.read("pools", from.pools, to.pools);
  in.read("src_indices", from.src_indices, to.src_indices);
  in.read("dst_indices", from.dst_indices, to.dst_indices);
  in.read("conv_pools", from.conv_pools, to.conv_pools);
  in.read("sources", from.sources, to.sources);
  in.read("logs", from.logs, to.logs);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.accepted_token_indices);
  in.read("conv_history", from.conv_history, to.conv_history);
  in.read("pad_slot_id", from.pad_slot_id, to.pad_slot_id);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(copy_states, CopyStatesArgs)

static void set_defaults(plait_flush_args& args) {
  args.pad_slot_id = -1;
  args.philox_rounds = 10;
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_flush_args& from, FlushArgs& to) {
  in.read("state", from.state, to.state);
  in.read("log", from.log, to.log);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("pad_slot_id", from.pad_slot_id, to.pad_slot_id);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.accepted_token_indices);
  in.read("state_scale", from.state_scale, to.state_scale);
  in.read("rand_seed", from.rand_seed, to.rand_seed);
  in.read("philox_rounds", from.philox_rounds, to.philox_rounds);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(flush, FlushArgs)

static void set_defaults(plait_layer_step_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
  args.early_state_load = 0;
}

static void read(Reader& in, const plait_layer_step_args& from, LayerStepArgs& to) {
  in.read("layer", from.layer, to.layer);
  in.read("pool", from.pool, to.pool);
  in.read("projection", from.projection, to.inputs.projection);
  in.read("z", from.z, to.inputs.z);
  in.read("ba", from.ba, to.inputs.ba);
  in.read("b", from.b, to.inputs.b);
  in.read("a", from.a, to.inputs.a);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("cu_seqlens", from.cu_seqlens, to.cu_seqlens);
  in.read("retrieve_parent_token", from.retrieve_parent_token, to.retrieve_parent_token);
  in.read("out", from.out, to.out);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
  in.read("early_state_load", from.early_state_load, to.early_state_load);
}

PLAIT_C_OPERATION(layer_step, LayerStepArgs)

static void set_defaults(plait_layer_prefill_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_layer_prefill_args& from, LayerPrefillArgs& to) {
  in.read("layer", from.layer, to.layer);
  in.read("pool", from.pool, to.pool);
  in.read("projection", from.projection, to.inputs.projection);
  in.read("z", from.z, to.inputs.z);
  in.read("ba", from.ba, to.inputs.ba);
  in.read("b", from.b, to.inputs.b);
  in.read("a", from.a, to.inputs.a);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("query_start_loc", from.query_start_loc, to.query_start_loc);
  in.read("max_query_len", from.max_query_len, to.max_query_len);
  in.read("has_initial_state", from.has_initial_state, to.has_initial_state);
  in.read("checkpoint_offsets", from.checkpoint_offsets, to.checkpoint_offsets);
  in.read("checkpoint_indices", from.checkpoint_indices, to.checkpoint_indices);
  in.read("out", from.out, to.out);
  in.read("workspace", from.workspace, to.workspace);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(layer_prefill, LayerPrefillArgs)

static void set_defaults(plait_pool_accept_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_pool_accept_args& from, PoolAcceptArgs& to) {
  in.read("pool", from.pool, to.pool);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("num_accepted_tokens", from.num_accepted_tokens, to.num_accepted_tokens);
  in.read("accepted_token_indices", from.accepted_token_indices, to.accepted_token_indices);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(pool_accept, PoolAcceptArgs)

static void set_defaults(plait_pool_copy_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_pool_copy_args& from, PoolCopyArgs& to) {
  in.read("pool", from.pool, to.pool);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.dst_state_batch_indices);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(pool_copy, PoolCopyArgs)

static void set_defaults(plait_pool_clear_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_pool_clear_args& from, PoolClearArgs& to) {
  in.read("pool", from.pool, to.pool);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(pool_clear, PoolClearArgs)

static void set_defaults(plait_pool_settle_args& args) {
  args.algorithm = "auto";
  args.enable_pdl = 0;
}

static void read(Reader& in, const plait_pool_settle_args& from, PoolSettleArgs& to) {
  in.read("pool", from.pool, to.pool);
  in.read("state_batch_indices", from.state_batch_indices, to.state_batch_indices);
  in.read("into", from.into, to.into);
  in.read("dst_state_batch_indices", from.dst_state_batch_indices, to.dst_state_batch_indices);
  in.read("algorithm", from.algorithm, to.algorithm);
  in.read("enable_pdl", from.enable_pdl, to.enable_pdl);
}

PLAIT_C_OPERATION(pool_settle, PoolSettleArgs)

// NOLINTEND(readability-static-accessed-through-instance)

}  // namespace plait::c_api
