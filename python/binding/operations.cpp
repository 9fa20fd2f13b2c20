// Written by `python -m api` from api/operations. Edit those, not this.
#include "module.h"

#include "ops/attention/append_kv/operation.h"
#include "ops/attention/paged_attention/operation.h"
#include "ops/attention/select_runs/operation.h"
#include "ops/attention/sparse_attention/operation.h"
#include "ops/conv/causal_conv1d_prefill/operation.h"
#include "ops/conv/causal_conv1d_update/operation.h"
#include "ops/delta/gated_delta_rule_layer_step/operation.h"
#include "ops/delta/gated_delta_rule_prefill/operation.h"
#include "ops/delta/gated_delta_rule_update/operation.h"
#include "ops/mamba/mamba2_layer_step/operation.h"
#include "ops/mamba/selective_state_update/operation.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "ops/norm/gated_rms_norm/operation.h"
#include "ops/pool/layer_prefill/operation.h"
#include "ops/pool/layer_step/operation.h"
#include "ops/pool/pool_accept/operation.h"
#include "ops/pool/pool_clear/operation.h"
#include "ops/pool/pool_copy/operation.h"
#include "ops/pool/pool_settle/operation.h"
#include "ops/states/copy_states/operation.h"
#include "ops/states/flush/operation.h"
#include "ops/states/reset_states/operation.h"

namespace plait::binding {

PLAIT_EXPORT(make_mamba2_layer) {
  Mamba2LayerArgs args;
  in.read("conv_weight", args.options.conv_weight);
  in.read("conv_bias", args.options.conv_bias);
  in.read("conv_activation", args.options.conv_activation);
  in.read("norm_weight", args.options.norm_weight);
  in.read("norm_eps", args.options.norm_eps);
  in.read("gate_activation", args.options.gate_activation);
  in.read("norm_before_gate", args.options.norm_before_gate);
  in.read("dtype", args.options.dtype);
  in.read("A", args.A);
  in.read("head_dim", args.head_dim);
  in.read("dstate", args.dstate);
  in.read("D", args.D);
  in.read("dt_bias", args.dt_bias);
  in.read("dt_softplus", args.dt_softplus);
  in.read("dt_limit", args.dt_limit);
  in.read("norm_group_size", args.norm_group_size);
  return new_handle(make_mamba2_layer(args));
}

PLAIT_EXPORT(make_gated_delta_net_layer) {
  GatedDeltaNetLayerArgs args;
  in.read("conv_weight", args.options.conv_weight);
  in.read("conv_bias", args.options.conv_bias);
  in.read("conv_activation", args.options.conv_activation);
  in.read("norm_weight", args.options.norm_weight);
  in.read("norm_eps", args.options.norm_eps);
  in.read("gate_activation", args.options.gate_activation);
  in.read("norm_before_gate", args.options.norm_before_gate);
  in.read("dtype", args.options.dtype);
  in.read("A_log", args.A_log);
  in.read("key_dim", args.key_dim);
  in.read("value_dim", args.value_dim);
  in.read("dt_bias", args.dt_bias);
  in.read("beta_scale", args.beta_scale);
  in.read("scale", args.scale);
  in.read("use_qk_l2norm", args.use_qk_l2norm);
  in.read("interleaved", args.interleaved);
  return new_handle(make_gated_delta_net_layer(args));
}

PLAIT_EXPORT(make_kda_layer) {
  KdaLayerArgs args;
  in.read("conv_weight", args.options.conv_weight);
  in.read("conv_bias", args.options.conv_bias);
  in.read("conv_activation", args.options.conv_activation);
  in.read("norm_weight", args.options.norm_weight);
  in.read("norm_eps", args.options.norm_eps);
  in.read("gate_activation", args.options.gate_activation);
  in.read("norm_before_gate", args.options.norm_before_gate);
  in.read("dtype", args.options.dtype);
  in.read("A_log", args.A_log);
  in.read("key_dim", args.key_dim);
  in.read("value_dim", args.value_dim);
  in.read("dt_bias", args.dt_bias);
  in.read("beta_scale", args.beta_scale);
  in.read("scale", args.scale);
  in.read("use_qk_l2norm", args.use_qk_l2norm);
  in.read("lower_bound", args.lower_bound);
  return new_handle(make_kda_layer(args));
}

PLAIT_EXPORT(make_pool) {
  PoolArgs args;
  in.read("layers", args.layers);
  in.read("slots", args.slots);
  in.read("state_format", args.state_format);
  in.read("max_tokens", args.max_tokens);
  in.read("log_length", args.log_length);
  in.read_writable("states", args.states);
  in.read_writable("conv_states", args.conv_states);
  in.read_writable("logs", args.logs);
  in.read_writable("state_scales", args.state_scales);
  in.read("conv_history", args.conv_history);
  in.read("pad_slot_id", args.pad_slot_id);
  in.read("rand_seed", args.rand_seed);
  in.read("philox_rounds", args.philox_rounds);
  return new_handle(make_pool(args));
}

PLAIT_EXPORT(causal_conv1d_update) {
  CausalConv1dUpdateArgs args;
  in.read("x", args.x);
  in.read_writable("conv_state", args.conv_state);
  in.read("weight", args.filter.weight);
  in.read("bias", args.filter.bias);
  in.read("activation", args.filter.activation);
  in.read("history", args.filter.history);
  in.read_writable("out", args.out);
  in.read("state_batch_indices", args.step.state_batch_indices);
  in.read("dst_state_batch_indices", args.step.dst_state_batch_indices);
  in.read("pad_slot_id", args.step.pad_slot_id);
  in.read("disable_state_update", args.step.disable_state_update);
  in.read("cu_seqlens", args.step.cu_seqlens);
  in.read("num_accepted_tokens", args.step.num_accepted_tokens);
  in.read("accepted_token_indices", args.step.accepted_token_indices);
  in.read_writable("intermediate_states_buffer", args.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", args.step.intermediate_state_indices);
  in.read("cache_steps", args.step.cache_steps);
  in.read("retrieve_parent_token", args.step.retrieve_parent_token);
  in.read("enable_pdl", args.step.enable_pdl);
  in.read("early_state_load", args.step.early_state_load);
  in.read("algorithm", args.algorithm);
  return call<conv_update::Op>(args, in);
}

PLAIT_EXPORT(causal_conv1d_prefill) {
  CausalConv1dPrefillArgs args;
  in.read("x", args.x);
  in.read("weight", args.filter.weight);
  in.read("bias", args.filter.bias);
  in.read("activation", args.filter.activation);
  in.read("history", args.filter.history);
  in.read("query_start_loc", args.prefill.query_start_loc);
  in.read("initial_states", args.prefill.initial_states);
  in.read("has_initial_state", args.prefill.has_initial_state);
  in.read_writable("final_states", args.prefill.final_states);
  in.read("state_batch_indices", args.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", args.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", args.prefill.pad_slot_id);
  in.read("checkpoint_offsets", args.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", args.prefill.checkpoint_indices);
  in.read_writable("checkpoint_states", args.prefill.checkpoint_states);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("enable_pdl", args.prefill.enable_pdl);
  in.read("algorithm", args.algorithm);
  return call<conv_prefill::Op>(args, in);
}

PLAIT_EXPORT(gated_rms_norm) {
  GatedRmsNormArgs args;
  in.read("x", args.x);
  in.read("weight", args.weight);
  in.read("z", args.z);
  in.read("group_size", args.group_size);
  in.read("eps", args.eps);
  in.read("activation", args.activation);
  in.read("norm_before_gate", args.norm_before_gate);
  in.read_writable("out", args.out);
  in.read("enable_pdl", args.enable_pdl);
  in.read("algorithm", args.algorithm);
  return call<norm::Op>(args, in);
}

PLAIT_EXPORT(selective_state_update) {
  SelectiveStateUpdateArgs args;
  in.read_writable("state", args.state);
  in.read("x", args.x);
  in.read("dt", args.dt);
  in.read("A", args.A);
  in.read("B", args.B);
  in.read("C", args.C);
  in.read("D", args.D);
  in.read("z", args.z);
  in.read("dt_bias", args.dt_bias);
  in.read("dt_softplus", args.dt_softplus);
  in.read("dt_limit", args.dt_limit);
  in.read_writable("out", args.out);
  in.read("state_batch_indices", args.step.state_batch_indices);
  in.read("dst_state_batch_indices", args.step.dst_state_batch_indices);
  in.read("pad_slot_id", args.step.pad_slot_id);
  in.read("disable_state_update", args.step.disable_state_update);
  in.read("cu_seqlens", args.step.cu_seqlens);
  in.read("num_accepted_tokens", args.step.num_accepted_tokens);
  in.read("accepted_token_indices", args.step.accepted_token_indices);
  in.read_writable("intermediate_states_buffer", args.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", args.step.intermediate_state_indices);
  in.read("cache_steps", args.step.cache_steps);
  in.read("retrieve_parent_token", args.step.retrieve_parent_token);
  in.read("enable_pdl", args.step.enable_pdl);
  in.read("early_state_load", args.step.early_state_load);
  in.read_writable("log", args.storage.log);
  in.read_writable("state_scale", args.storage.state_scale);
  in.read_writable("intermediate_state_scales", args.storage.intermediate_state_scales);
  in.read("rand_seed", args.storage.rand_seed);
  in.read("philox_rounds", args.storage.philox_rounds);
  in.read("algorithm", args.algorithm);
  in.read("pad_reads_zero", args.pad_reads_zero);
  return call<ssu::Op>(args, in);
}

PLAIT_EXPORT(mamba2_layer_step) {
  Mamba2LayerStepArgs args;
  in.read_writable("state", args.state);
  in.read_writable("conv_state", args.conv_state);
  in.read("projection", args.projection);
  in.read("conv_weight", args.conv.weight);
  in.read("conv_bias", args.conv.bias);
  in.read("conv_activation", args.conv.activation);
  in.read("conv_history", args.conv.history);
  in.read("norm_weight", args.norm.weight);
  in.read("norm_eps", args.norm.eps);
  in.read("gate_activation", args.norm.gate_activation);
  in.read("norm_before_gate", args.norm.before_gate);
  in.read_writable("out", args.out);
  in.read("state_batch_indices", args.step.state_batch_indices);
  in.read("dst_state_batch_indices", args.step.dst_state_batch_indices);
  in.read("pad_slot_id", args.step.pad_slot_id);
  in.read("disable_state_update", args.step.disable_state_update);
  in.read("cu_seqlens", args.step.cu_seqlens);
  in.read("num_accepted_tokens", args.step.num_accepted_tokens);
  in.read("accepted_token_indices", args.step.accepted_token_indices);
  in.read_writable("intermediate_states_buffer", args.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", args.step.intermediate_state_indices);
  in.read("cache_steps", args.step.cache_steps);
  in.read("retrieve_parent_token", args.step.retrieve_parent_token);
  in.read("enable_pdl", args.step.enable_pdl);
  in.read("early_state_load", args.step.early_state_load);
  in.read_writable("log", args.storage.log);
  in.read_writable("state_scale", args.storage.state_scale);
  in.read_writable("intermediate_state_scales", args.storage.intermediate_state_scales);
  in.read("rand_seed", args.storage.rand_seed);
  in.read("philox_rounds", args.storage.philox_rounds);
  in.read_writable("intermediate_conv_windows", args.intermediate_conv_windows);
  in.read("algorithm", args.algorithm);
  in.read("A", args.A);
  in.read("D", args.D);
  in.read("dt_bias", args.dt_bias);
  in.read("dt_softplus", args.dt_softplus);
  in.read("dt_limit", args.dt_limit);
  in.read("norm_group_size", args.norm_group_size);
  in.read("z", args.z);
  return call<mamba2_layer::Op>(args, in);
}

PLAIT_EXPORT(ssd_prefill) {
  SsdPrefillArgs args;
  in.read("x", args.x);
  in.read("dt", args.dt);
  in.read("A", args.A);
  in.read("B", args.B);
  in.read("C", args.C);
  in.read("D", args.D);
  in.read("z", args.z);
  in.read("dt_bias", args.dt_bias);
  in.read("dt_softplus", args.dt_softplus);
  in.read("dt_limit", args.dt_limit);
  in.read("query_start_loc", args.prefill.query_start_loc);
  in.read("initial_states", args.prefill.initial_states);
  in.read("has_initial_state", args.prefill.has_initial_state);
  in.read_writable("final_states", args.prefill.final_states);
  in.read("state_batch_indices", args.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", args.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", args.prefill.pad_slot_id);
  in.read("checkpoint_offsets", args.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", args.prefill.checkpoint_indices);
  in.read_writable("checkpoint_states", args.prefill.checkpoint_states);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.prefill.enable_pdl);
  in.read("max_query_len", args.max_query_len);
  return call<ssd::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_update) {
  GatedDeltaRuleUpdateArgs args;
  in.read_writable("state", args.state);
  in.read("q", args.q);
  in.read("k", args.k);
  in.read("v", args.v);
  in.read("alpha", args.gates.alpha);
  in.read("log_alpha", args.gates.log_alpha);
  in.read("a", args.gates.a);
  in.read("A_log", args.gates.A_log);
  in.read("dt_bias", args.gates.dt_bias);
  in.read("lower_bound", args.gates.lower_bound);
  in.read("beta", args.gates.beta);
  in.read("b", args.gates.b);
  in.read("beta_scale", args.gates.beta_scale);
  in.read("scale", args.gates.scale);
  in.read("use_qk_l2norm", args.gates.use_qk_l2norm);
  in.read_writable("out", args.out);
  in.read("state_batch_indices", args.step.state_batch_indices);
  in.read("dst_state_batch_indices", args.step.dst_state_batch_indices);
  in.read("pad_slot_id", args.step.pad_slot_id);
  in.read("disable_state_update", args.step.disable_state_update);
  in.read("cu_seqlens", args.step.cu_seqlens);
  in.read("num_accepted_tokens", args.step.num_accepted_tokens);
  in.read("accepted_token_indices", args.step.accepted_token_indices);
  in.read_writable("intermediate_states_buffer", args.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", args.step.intermediate_state_indices);
  in.read("cache_steps", args.step.cache_steps);
  in.read("retrieve_parent_token", args.step.retrieve_parent_token);
  in.read("enable_pdl", args.step.enable_pdl);
  in.read("early_state_load", args.step.early_state_load);
  in.read_writable("log", args.storage.log);
  in.read_writable("state_scale", args.storage.state_scale);
  in.read_writable("intermediate_state_scales", args.storage.intermediate_state_scales);
  in.read("rand_seed", args.storage.rand_seed);
  in.read("philox_rounds", args.storage.philox_rounds);
  in.read("algorithm", args.algorithm);
  return call<delta_step::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_prefill) {
  GatedDeltaRulePrefillArgs args;
  in.read("q", args.q);
  in.read("k", args.k);
  in.read("v", args.v);
  in.read("alpha", args.gates.alpha);
  in.read("log_alpha", args.gates.log_alpha);
  in.read("a", args.gates.a);
  in.read("A_log", args.gates.A_log);
  in.read("dt_bias", args.gates.dt_bias);
  in.read("lower_bound", args.gates.lower_bound);
  in.read("beta", args.gates.beta);
  in.read("b", args.gates.b);
  in.read("beta_scale", args.gates.beta_scale);
  in.read("scale", args.gates.scale);
  in.read("use_qk_l2norm", args.gates.use_qk_l2norm);
  in.read("query_start_loc", args.prefill.query_start_loc);
  in.read("initial_states", args.prefill.initial_states);
  in.read("has_initial_state", args.prefill.has_initial_state);
  in.read_writable("final_states", args.prefill.final_states);
  in.read("state_batch_indices", args.prefill.state_batch_indices);
  in.read("dst_state_batch_indices", args.prefill.dst_state_batch_indices);
  in.read("pad_slot_id", args.prefill.pad_slot_id);
  in.read("checkpoint_offsets", args.prefill.checkpoint_offsets);
  in.read("checkpoint_indices", args.prefill.checkpoint_indices);
  in.read_writable("checkpoint_states", args.prefill.checkpoint_states);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.prefill.enable_pdl);
  in.read("max_query_len", args.max_query_len);
  return call<delta_prefill::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_layer_step) {
  GatedDeltaRuleLayerStepArgs args;
  in.read_writable("state", args.state);
  in.read_writable("conv_state", args.conv_state);
  in.read("projection", args.projection);
  in.read("conv_weight", args.conv.weight);
  in.read("conv_bias", args.conv.bias);
  in.read("conv_activation", args.conv.activation);
  in.read("conv_history", args.conv.history);
  in.read("norm_weight", args.norm.weight);
  in.read("norm_eps", args.norm.eps);
  in.read("gate_activation", args.norm.gate_activation);
  in.read("norm_before_gate", args.norm.before_gate);
  in.read_writable("out", args.out);
  in.read("state_batch_indices", args.step.state_batch_indices);
  in.read("dst_state_batch_indices", args.step.dst_state_batch_indices);
  in.read("pad_slot_id", args.step.pad_slot_id);
  in.read("disable_state_update", args.step.disable_state_update);
  in.read("cu_seqlens", args.step.cu_seqlens);
  in.read("num_accepted_tokens", args.step.num_accepted_tokens);
  in.read("accepted_token_indices", args.step.accepted_token_indices);
  in.read_writable("intermediate_states_buffer", args.step.intermediate_states_buffer);
  in.read("intermediate_state_indices", args.step.intermediate_state_indices);
  in.read("cache_steps", args.step.cache_steps);
  in.read("retrieve_parent_token", args.step.retrieve_parent_token);
  in.read("enable_pdl", args.step.enable_pdl);
  in.read("early_state_load", args.step.early_state_load);
  in.read_writable("log", args.storage.log);
  in.read_writable("state_scale", args.storage.state_scale);
  in.read_writable("intermediate_state_scales", args.storage.intermediate_state_scales);
  in.read("rand_seed", args.storage.rand_seed);
  in.read("philox_rounds", args.storage.philox_rounds);
  in.read_writable("intermediate_conv_windows", args.intermediate_conv_windows);
  in.read("algorithm", args.algorithm);
  in.read("ba", args.ba);
  in.read("z", args.z);
  in.read("interleaved", args.interleaved);
  in.read("alpha", args.gates.alpha);
  in.read("log_alpha", args.gates.log_alpha);
  in.read("a", args.gates.a);
  in.read("A_log", args.gates.A_log);
  in.read("dt_bias", args.gates.dt_bias);
  in.read("lower_bound", args.gates.lower_bound);
  in.read("beta", args.gates.beta);
  in.read("b", args.gates.b);
  in.read("beta_scale", args.gates.beta_scale);
  in.read("scale", args.gates.scale);
  in.read("use_qk_l2norm", args.gates.use_qk_l2norm);
  return call<delta_layer::Op>(args, in);
}

PLAIT_EXPORT(paged_attention) {
  PagedAttentionArgs args;
  in.read("q", args.q);
  in.read("k_cache", args.k_cache);
  in.read("v_cache", args.v_cache);
  in.read("page_table", args.page_table);
  in.read("seq_lens", args.seq_lens);
  in.read("kv_layout", args.kv_layout);
  in.read("cu_seqlens", args.cu_seqlens);
  in.read("max_query_len", args.max_query_len);
  in.read("draft_mask", args.draft_mask);
  in.read("softmax_scale", args.softmax_scale);
  in.read("q_scale", args.q_scale);
  in.read("k_scale", args.k_scale);
  in.read("v_scale", args.v_scale);
  in.read("out_scale", args.out_scale);
  in.read("sinks", args.sinks);
  in.read("sliding_window", args.sliding_window);
  in.read("soft_cap", args.soft_cap);
  in.read_writable("out", args.out);
  in.read_writable("lse", args.lse);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  in.read_writable("workspace", args.workspace);
  return call<attention::Op>(args, in);
}

PLAIT_EXPORT(append_kv) {
  AppendKvArgs args;
  in.read("k", args.k);
  in.read("v", args.v);
  in.read_writable("k_cache", args.k_cache);
  in.read_writable("v_cache", args.v_cache);
  in.read("page_table", args.page_table);
  in.read("seq_lens", args.seq_lens);
  in.read("cu_seqlens", args.cu_seqlens);
  in.read("slot_mapping", args.slot_mapping);
  in.read("pad_slot_id", args.pad_slot_id);
  in.read("kv_layout", args.kv_layout);
  in.read("k_scale", args.k_scale);
  in.read("v_scale", args.v_scale);
  in.read("enable_pdl", args.enable_pdl);
  in.read("algorithm", args.algorithm);
  return call<append::Op>(args, in);
}

PLAIT_EXPORT(select_runs) {
  SelectRunsArgs args;
  in.read("q", args.q);
  in.read("k_cache", args.k_cache);
  in.read("page_table", args.page_table);
  in.read("seq_lens", args.seq_lens);
  in.read("run_length", args.run_length);
  in.read("top_k", args.top_k);
  in.read("cu_seqlens", args.cu_seqlens);
  in.read("max_query_len", args.max_query_len);
  in.read("positions", args.positions);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<selection::Op>(args, in);
}

PLAIT_EXPORT(sparse_attention) {
  SparseAttentionArgs args;
  in.read("q", args.q);
  in.read("k_cache", args.k_cache);
  in.read("v_cache", args.v_cache);
  in.read("page_table", args.page_table);
  in.read("seq_lens", args.seq_lens);
  in.read("runs", args.runs);
  in.read("run_length", args.run_length);
  in.read("gate", args.gate);
  in.read("kv_layout", args.kv_layout);
  in.read("cu_seqlens", args.cu_seqlens);
  in.read("max_query_len", args.max_query_len);
  in.read("positions", args.positions);
  in.read("softmax_scale", args.softmax_scale);
  in.read("q_scale", args.q_scale);
  in.read("k_scale", args.k_scale);
  in.read("v_scale", args.v_scale);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<sparse::Op>(args, in);
}

PLAIT_EXPORT(reset_states) {
  ResetStatesArgs args;
  in.read_writable("ssm_states", args.ssm_states);
  in.read_writable("conv_states", args.conv_states);
  in.read("state_indices", args.state_indices);
  in.read("has_initial_states", args.has_initial_states);
  in.read("pad_slot_id", args.pad_slot_id);
  in.read_writable("log", args.log);
  in.read_writable("state_scale", args.state_scale);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<reset::Op>(args, in);
}

PLAIT_EXPORT(copy_states) {
  CopyStatesArgs args;
  in.read_writable("pools", args.pools);
  in.read("src_indices", args.src_indices);
  in.read("dst_indices", args.dst_indices);
  in.read_writable("conv_pools", args.conv_pools);
  in.read("sources", args.sources);
  in.read_writable("logs", args.logs);
  in.read("num_accepted_tokens", args.num_accepted_tokens);
  in.read("accepted_token_indices", args.accepted_token_indices);
  in.read("conv_history", args.conv_history);
  in.read("pad_slot_id", args.pad_slot_id);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<copy::Op>(args, in);
}

PLAIT_EXPORT(flush) {
  FlushArgs args;
  in.read_writable("state", args.state);
  in.read_writable("log", args.log);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("pad_slot_id", args.pad_slot_id);
  in.read("num_accepted_tokens", args.num_accepted_tokens);
  in.read("accepted_token_indices", args.accepted_token_indices);
  in.read_writable("state_scale", args.state_scale);
  in.read("rand_seed", args.rand_seed);
  in.read("philox_rounds", args.philox_rounds);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<flush_log::Op>(args, in);
}

PLAIT_EXPORT(layer_step) {
  LayerStepArgs args;
  in.read("layer", args.layer);
  in.read("pool", args.pool);
  in.read("projection", args.inputs.projection);
  in.read("z", args.inputs.z);
  in.read("ba", args.inputs.ba);
  in.read("b", args.inputs.b);
  in.read("a", args.inputs.a);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("cu_seqlens", args.cu_seqlens);
  in.read("retrieve_parent_token", args.retrieve_parent_token);
  in.read_writable("out", args.out);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  in.read("early_state_load", args.early_state_load);
  return call<pool::step::Op>(args, in);
}

PLAIT_EXPORT(layer_prefill) {
  LayerPrefillArgs args;
  in.read("layer", args.layer);
  in.read("pool", args.pool);
  in.read("projection", args.inputs.projection);
  in.read("z", args.inputs.z);
  in.read("ba", args.inputs.ba);
  in.read("b", args.inputs.b);
  in.read("a", args.inputs.a);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("query_start_loc", args.query_start_loc);
  in.read("max_query_len", args.max_query_len);
  in.read("has_initial_state", args.has_initial_state);
  in.read("checkpoint_offsets", args.checkpoint_offsets);
  in.read("checkpoint_indices", args.checkpoint_indices);
  in.read_writable("out", args.out);
  in.read_writable("workspace", args.workspace);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<pool::prefill::Op>(args, in);
}

PLAIT_EXPORT(pool_accept) {
  PoolAcceptArgs args;
  in.read("pool", args.pool);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("num_accepted_tokens", args.num_accepted_tokens);
  in.read("accepted_token_indices", args.accepted_token_indices);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<pool::accept::Op>(args, in);
}

PLAIT_EXPORT(pool_copy) {
  PoolCopyArgs args;
  in.read("pool", args.pool);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("dst_state_batch_indices", args.dst_state_batch_indices);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<pool::copy::Op>(args, in);
}

PLAIT_EXPORT(pool_clear) {
  PoolClearArgs args;
  in.read("pool", args.pool);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<pool::clear::Op>(args, in);
}

PLAIT_EXPORT(pool_settle) {
  PoolSettleArgs args;
  in.read("pool", args.pool);
  in.read("state_batch_indices", args.state_batch_indices);
  in.read("into", args.into);
  in.read("dst_state_batch_indices", args.dst_state_batch_indices);
  in.read("algorithm", args.algorithm);
  in.read("enable_pdl", args.enable_pdl);
  return call<pool::settle::Op>(args, in);
}

}  // namespace plait::binding
