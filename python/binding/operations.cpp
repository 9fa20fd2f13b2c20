// One function for each operation. It reads the arguments in the order that Python passes them.
#include "module.h"

#include "bench/floor.h"
#include "ops/attention/append_kv/operation.h"
#include "ops/attention/paged_attention/operation.h"
#include "ops/conv/causal_conv1d_prefill/operation.h"
#include "ops/conv/causal_conv1d_update/operation.h"
#include "ops/delta/gated_delta_rule_layer_step/operation.h"
#include "ops/delta/gated_delta_rule_prefill/operation.h"
#include "ops/delta/gated_delta_rule_update/operation.h"
#include "ops/mamba/mamba2_layer_step/operation.h"
#include "ops/mamba/selective_state_update/operation.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "ops/norm/gated_rms_norm/operation.h"
#include "ops/states/copy_states/operation.h"
#include "ops/states/flush/operation.h"
#include "ops/states/reset_states/operation.h"

#define READ(field) in.read(#field, args.field)
#define READ_WRITABLE(field) in.read_writable(#field, args.field)

namespace plait::binding {
namespace {

void read(Arguments& in, StepOptions& args) {
  READ(state_batch_indices);
  READ(dst_state_batch_indices);
  READ(pad_slot_id);
  READ(disable_state_update);
  READ(cu_seqlens);
  READ(num_accepted_tokens);
  READ(accepted_token_indices);
  READ_WRITABLE(intermediate_states_buffer);
  READ(intermediate_state_indices);
  READ(cache_steps);
  READ(retrieve_parent_token);
  READ(enable_pdl);
  READ(early_state_load);
}

void read(Arguments& in, StateStorage& args) {
  READ_WRITABLE(log);
  READ_WRITABLE(state_scale);
  READ_WRITABLE(intermediate_state_scales);
  READ(rand_seed);
  READ(philox_rounds);
}

void read(Arguments& in, PrefillOptions& args) {
  READ(query_start_loc);
  READ(initial_states);
  READ(has_initial_state);
  READ_WRITABLE(final_states);
  READ(state_batch_indices);
  READ(dst_state_batch_indices);
  READ(pad_slot_id);
  READ(checkpoint_offsets);
  READ(checkpoint_indices);
  READ_WRITABLE(checkpoint_states);
}

void read(Arguments& in, DeltaRuleGates& args) {
  READ(alpha);
  READ(log_alpha);
  READ(a);
  READ(A_log);
  READ(dt_bias);
  READ(lower_bound);
  READ(beta);
  READ(b);
  READ(beta_scale);
  READ(scale);
  READ(use_qk_l2norm);
}

void read(Arguments& in, ConvFilter& filter, const conv::Names& names) {
  in.read(names.weight, filter.weight);
  in.read(names.bias, filter.bias);
  in.read(names.activation, filter.activation);
  in.read(names.history, filter.history);
}

// What both fused layers have.
template <class Args>
void read_layer(Arguments& in, Args& args) {
  READ_WRITABLE(state);
  READ_WRITABLE(conv_state);
  READ(projection);
  read(in, args.conv, layer::names);
  in.read("norm_weight", args.norm.weight);
  in.read("norm_eps", args.norm.eps);
  in.read("gate_activation", args.norm.gate_activation);
  in.read("norm_before_gate", args.norm.before_gate);
  READ_WRITABLE(out);
  read(in, args.step);
  read(in, args.storage);
  READ_WRITABLE(intermediate_conv_windows);
  READ(algorithm);
}

}  // namespace

PLAIT_EXPORT(selective_state_update) {
  SelectiveStateUpdateArgs args;
  READ_WRITABLE(state);
  READ(x);
  READ(dt);
  READ(A);
  READ(B);
  READ(C);
  READ(D);
  READ(z);
  READ(dt_bias);
  READ(dt_softplus);
  READ(dt_limit);
  READ_WRITABLE(out);
  read(in, args.step);
  read(in, args.storage);
  READ(algorithm);
  return call<ssu::Op>(args, in);
}

PLAIT_EXPORT(ssd_prefill) {
  SsdPrefillArgs args;
  READ(x);
  READ(dt);
  READ(A);
  READ(B);
  READ(C);
  READ(D);
  READ(z);
  READ(dt_bias);
  READ(dt_softplus);
  READ(dt_limit);
  read(in, args.prefill);
  READ_WRITABLE(out);
  READ_WRITABLE(workspace);
  READ(algorithm);
  return call<ssd::Op>(args, in);
}

PLAIT_EXPORT(mamba2_layer_step) {
  Mamba2LayerStepArgs args;
  read_layer(in, args);
  READ(A);
  READ(D);
  READ(dt_bias);
  READ(dt_softplus);
  READ(dt_limit);
  READ(norm_group_size);
  return call<mamba2_layer::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_update) {
  GatedDeltaRuleUpdateArgs args;
  READ_WRITABLE(state);
  READ(q);
  READ(k);
  READ(v);
  read(in, args.gates);
  READ_WRITABLE(out);
  read(in, args.step);
  read(in, args.storage);
  return call<delta_step::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_prefill) {
  GatedDeltaRulePrefillArgs args;
  READ(q);
  READ(k);
  READ(v);
  read(in, args.gates);
  read(in, args.prefill);
  READ_WRITABLE(out);
  READ_WRITABLE(workspace);
  READ(algorithm);
  return call<delta_prefill::Op>(args, in);
}

PLAIT_EXPORT(gated_delta_rule_layer_step) {
  GatedDeltaRuleLayerStepArgs args;
  read_layer(in, args);
  READ(ba);
  READ(z);
  READ(interleaved);
  read(in, args.gates);
  return call<delta_layer::Op>(args, in);
}

PLAIT_EXPORT(causal_conv1d_update) {
  CausalConv1dUpdateArgs args;
  READ(x);
  READ_WRITABLE(conv_state);
  read(in, args.filter, conv::own_names);
  READ_WRITABLE(out);
  read(in, args.step);
  return call<conv_update::Op>(args, in);
}

PLAIT_EXPORT(causal_conv1d_prefill) {
  CausalConv1dPrefillArgs args;
  READ(x);
  read(in, args.filter, conv::own_names);
  read(in, args.prefill);
  READ_WRITABLE(out);
  READ_WRITABLE(workspace);
  return call<conv_prefill::Op>(args, in);
}

PLAIT_EXPORT(paged_attention) {
  PagedAttentionArgs args;
  READ(q);
  READ(k_cache);
  READ(v_cache);
  READ(page_table);
  READ(seq_lens);
  READ(kv_layout);
  READ(cu_seqlens);
  READ(max_query_len);
  READ(draft_mask);
  READ(softmax_scale);
  READ(q_scale);
  READ(k_scale);
  READ(v_scale);
  READ(out_scale);
  READ(sinks);
  READ(sliding_window);
  READ(soft_cap);
  READ_WRITABLE(out);
  READ_WRITABLE(lse);
  READ(algorithm);
  READ(enable_pdl);
  READ_WRITABLE(workspace);
  return call<attention::Op>(args, in);
}

PLAIT_EXPORT(append_kv) {
  AppendKvArgs args;
  READ(k);
  READ(v);
  READ_WRITABLE(k_cache);
  READ_WRITABLE(v_cache);
  READ(page_table);
  READ(seq_lens);
  READ(cu_seqlens);
  READ(slot_mapping);
  READ(pad_slot_id);
  READ(kv_layout);
  READ(k_scale);
  READ(v_scale);
  READ(enable_pdl);
  return call<append::Op>(args, in);
}

PLAIT_EXPORT(gated_rms_norm) {
  GatedRmsNormArgs args;
  READ(x);
  READ(weight);
  READ(z);
  READ(group_size);
  READ(eps);
  READ(activation);
  READ(norm_before_gate);
  READ_WRITABLE(out);
  READ(enable_pdl);
  return call<norm::Op>(args, in);
}

PLAIT_EXPORT(reset_states) {
  ResetStatesArgs args;
  READ_WRITABLE(ssm_states);
  READ_WRITABLE(conv_states);
  READ(state_indices);
  READ(has_initial_states);
  READ(pad_slot_id);
  READ_WRITABLE(log);
  READ_WRITABLE(state_scale);
  return call<reset::Op>(args, in);
}

PLAIT_EXPORT(copy_states) {
  CopyStatesArgs args;
  READ_WRITABLE(pools);
  READ(src_indices);
  READ(dst_indices);
  READ_WRITABLE(conv_pools);
  READ(sources);
  READ_WRITABLE(logs);
  READ(num_accepted_tokens);
  READ(accepted_token_indices);
  READ(conv_history);
  READ(pad_slot_id);
  return call<copy::Op>(args, in);
}

PLAIT_EXPORT(flush) {
  FlushArgs args;
  READ_WRITABLE(state);
  READ_WRITABLE(log);
  READ(state_batch_indices);
  READ(pad_slot_id);
  READ(num_accepted_tokens);
  READ(accepted_token_indices);
  READ_WRITABLE(state_scale);
  READ(rand_seed);
  READ(philox_rounds);
  return call<flush_log::Op>(args, in);
}

PLAIT_EXPORT(log_width) {
  LogSizes args{};
  READ(recurrence);
  READ(heads);
  READ(head_dim);
  READ(dstate);
  READ(groups);
  READ(element_bytes);
  READ(length);
  return own(PyLong_FromLong(log_shape(args)[2]));
}

PLAIT_EXPORT(move_bytes) {
  bench::FloorArgs args;
  READ(from);
  READ_WRITABLE(to);
  READ(also);
  return call<bench::Floor>(args, in);
}

}  // namespace plait::binding
