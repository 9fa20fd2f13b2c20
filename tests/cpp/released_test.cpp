// The structs of release 0.1.0 keep their members' names, types, order and defaults. A designated
// initializer compiles only in declaration order, and `of` converts to one type alone.
#include <gtest/gtest.h>

#include "plait/plait.h"

namespace plait {
namespace {

using i64 = std::int64_t;
using Maybe = std::optional<Tensor>;
using Text = std::string_view;
using List = std::span<const Tensor>;
using Interval = std::pair<double, double>;

template <class T>
struct Exactly {
  template <std::same_as<T> U>
  operator U() const {
    return {};
  }
};

template <class T>
constexpr Exactly<T> of;

template <class... Structs>
void compiles(const Structs&... /*structs*/) {}

TEST(Released, StructsKeepTheirMembers) {
  compiles(StepOptions{.state_batch_indices = of<Maybe>,
                       .dst_state_batch_indices = of<Maybe>,
                       .pad_slot_id = of<i64>,
                       .disable_state_update = of<bool>,
                       .cu_seqlens = of<Maybe>,
                       .num_accepted_tokens = of<Maybe>,
                       .accepted_token_indices = of<Maybe>,
                       .intermediate_states_buffer = of<Maybe>,
                       .intermediate_state_indices = of<Maybe>,
                       .cache_steps = of<i64>,
                       .retrieve_parent_token = of<Maybe>,
                       .enable_pdl = of<bool>,
                       .early_state_load = of<bool>});
  compiles(StateStorage{.log = of<Maybe>,
                        .state_scale = of<Maybe>,
                        .intermediate_state_scales = of<Maybe>,
                        .rand_seed = of<Maybe>,
                        .philox_rounds = of<i64>});
  compiles(PrefillOptions{.query_start_loc = of<Maybe>,
                          .initial_states = of<Maybe>,
                          .has_initial_state = of<Maybe>,
                          .final_states = of<Maybe>,
                          .state_batch_indices = of<Maybe>,
                          .dst_state_batch_indices = of<Maybe>,
                          .pad_slot_id = of<i64>,
                          .checkpoint_offsets = of<Maybe>,
                          .checkpoint_indices = of<Maybe>,
                          .checkpoint_states = of<Maybe>});
  compiles(ConvFilter{.weight = of<Tensor>,
                      .bias = of<Maybe>,
                      .activation = of<std::optional<Text>>,
                      .history = of<std::optional<i64>>});
  compiles(CausalConv1dUpdateArgs{.x = of<Tensor>,
                                  .conv_state = of<Tensor>,
                                  .filter = of<ConvFilter>,
                                  .out = of<Tensor>,
                                  .step = of<StepOptions>});
  compiles(CausalConv1dPrefillArgs{.x = of<Tensor>,
                                   .filter = of<ConvFilter>,
                                   .prefill = of<PrefillOptions>,
                                   .out = of<Tensor>,
                                   .workspace = of<Maybe>});
  compiles(OutputNorm{.weight = of<Maybe>,
                      .eps = of<double>,
                      .gate_activation = of<Text>,
                      .before_gate = of<std::optional<bool>>});
  compiles(GatedRmsNormArgs{.x = of<Tensor>,
                            .weight = of<Maybe>,
                            .z = of<Maybe>,
                            .group_size = of<std::optional<i64>>,
                            .eps = of<double>,
                            .activation = of<Text>,
                            .norm_before_gate = of<bool>,
                            .out = of<Tensor>,
                            .enable_pdl = of<bool>});
  compiles(SelectiveStateUpdateArgs{.state = of<Tensor>,
                                    .x = of<Tensor>,
                                    .dt = of<Tensor>,
                                    .A = of<Tensor>,
                                    .B = of<Tensor>,
                                    .C = of<Tensor>,
                                    .D = of<Maybe>,
                                    .z = of<Maybe>,
                                    .dt_bias = of<Maybe>,
                                    .dt_softplus = of<bool>,
                                    .dt_limit = of<std::optional<Interval>>,
                                    .out = of<Tensor>,
                                    .step = of<StepOptions>,
                                    .storage = of<StateStorage>,
                                    .algorithm = of<Text>});
  compiles(Mamba2LayerStepArgs{.state = of<Tensor>,
                               .conv_state = of<Tensor>,
                               .projection = of<Tensor>,
                               .conv = of<ConvFilter>,
                               .A = of<Tensor>,
                               .D = of<Maybe>,
                               .dt_bias = of<Maybe>,
                               .dt_softplus = of<bool>,
                               .dt_limit = of<std::optional<Interval>>,
                               .norm = of<OutputNorm>,
                               .norm_group_size = of<std::optional<i64>>,
                               .out = of<Tensor>,
                               .step = of<StepOptions>,
                               .storage = of<StateStorage>,
                               .intermediate_conv_windows = of<Maybe>,
                               .algorithm = of<Text>});
  compiles(SsdPrefillArgs{.x = of<Tensor>,
                          .dt = of<Tensor>,
                          .A = of<Tensor>,
                          .B = of<Tensor>,
                          .C = of<Tensor>,
                          .D = of<Maybe>,
                          .z = of<Maybe>,
                          .dt_bias = of<Maybe>,
                          .dt_softplus = of<bool>,
                          .dt_limit = of<std::optional<Interval>>,
                          .prefill = of<PrefillOptions>,
                          .out = of<Tensor>,
                          .workspace = of<Maybe>,
                          .algorithm = of<Text>});
  compiles(DeltaRuleGates{.alpha = of<Maybe>,
                          .log_alpha = of<Maybe>,
                          .a = of<Maybe>,
                          .A_log = of<Maybe>,
                          .dt_bias = of<Maybe>,
                          .lower_bound = of<std::optional<double>>,
                          .beta = of<Maybe>,
                          .b = of<Maybe>,
                          .beta_scale = of<double>,
                          .scale = of<std::optional<double>>,
                          .use_qk_l2norm = of<bool>});
  compiles(GatedDeltaRuleUpdateArgs{.state = of<Tensor>,
                                    .q = of<Tensor>,
                                    .k = of<Tensor>,
                                    .v = of<Tensor>,
                                    .gates = of<DeltaRuleGates>,
                                    .out = of<Tensor>,
                                    .step = of<StepOptions>,
                                    .storage = of<StateStorage>});
  compiles(GatedDeltaRulePrefillArgs{.q = of<Tensor>,
                                     .k = of<Tensor>,
                                     .v = of<Tensor>,
                                     .gates = of<DeltaRuleGates>,
                                     .prefill = of<PrefillOptions>,
                                     .out = of<Tensor>,
                                     .workspace = of<Maybe>,
                                     .algorithm = of<Text>});
  compiles(GatedDeltaRuleLayerStepArgs{.state = of<Tensor>,
                                       .conv_state = of<Tensor>,
                                       .projection = of<Tensor>,
                                       .conv = of<ConvFilter>,
                                       .ba = of<Maybe>,
                                       .z = of<Maybe>,
                                       .interleaved = of<bool>,
                                       .gates = of<DeltaRuleGates>,
                                       .norm = of<OutputNorm>,
                                       .out = of<Tensor>,
                                       .step = of<StepOptions>,
                                       .storage = of<StateStorage>,
                                       .intermediate_conv_windows = of<Maybe>,
                                       .algorithm = of<Text>});
  compiles(PagedAttentionArgs{.q = of<Tensor>,
                              .k_cache = of<Tensor>,
                              .v_cache = of<Tensor>,
                              .page_table = of<Tensor>,
                              .seq_lens = of<Tensor>,
                              .kv_layout = of<Text>,
                              .cu_seqlens = of<Maybe>,
                              .max_query_len = of<std::optional<i64>>,
                              .draft_mask = of<Maybe>,
                              .softmax_scale = of<std::optional<double>>,
                              .q_scale = of<Scale>,
                              .k_scale = of<Scale>,
                              .v_scale = of<Scale>,
                              .out_scale = of<Scale>,
                              .sinks = of<Maybe>,
                              .sliding_window = of<std::optional<i64>>,
                              .soft_cap = of<std::optional<double>>,
                              .out = of<Tensor>,
                              .lse = of<Maybe>,
                              .workspace = of<Maybe>,
                              .algorithm = of<Text>,
                              .enable_pdl = of<bool>});
  compiles(AppendKvArgs{.k = of<Tensor>,
                        .v = of<Tensor>,
                        .k_cache = of<Tensor>,
                        .v_cache = of<Tensor>,
                        .page_table = of<Maybe>,
                        .seq_lens = of<Maybe>,
                        .cu_seqlens = of<Maybe>,
                        .slot_mapping = of<Maybe>,
                        .pad_slot_id = of<i64>,
                        .kv_layout = of<Text>,
                        .k_scale = of<Scale>,
                        .v_scale = of<Scale>,
                        .enable_pdl = of<bool>});
  compiles(ResetStatesArgs{.ssm_states = of<Maybe>,
                           .conv_states = of<Maybe>,
                           .state_indices = of<Tensor>,
                           .has_initial_states = of<Tensor>,
                           .pad_slot_id = of<i64>,
                           .log = of<Maybe>,
                           .state_scale = of<Maybe>});
  compiles(CopyStatesArgs{.pools = of<List>,
                          .src_indices = of<Tensor>,
                          .dst_indices = of<Tensor>,
                          .conv_pools = of<List>,
                          .sources = of<List>,
                          .logs = of<List>,
                          .num_accepted_tokens = of<Maybe>,
                          .accepted_token_indices = of<Maybe>,
                          .conv_history = of<std::optional<i64>>,
                          .pad_slot_id = of<i64>});
  compiles(LogSizes{.recurrence = of<Text>,
                    .heads = of<i64>,
                    .head_dim = of<i64>,
                    .dstate = of<i64>,
                    .groups = of<i64>,
                    .element_bytes = of<i64>,
                    .length = of<i64>});
  compiles(FlushArgs{.state = of<Tensor>,
                     .log = of<Tensor>,
                     .state_batch_indices = of<Tensor>,
                     .pad_slot_id = of<i64>,
                     .num_accepted_tokens = of<Maybe>,
                     .accepted_token_indices = of<Maybe>,
                     .state_scale = of<Maybe>,
                     .rand_seed = of<Maybe>,
                     .philox_rounds = of<i64>});
  compiles(Target{
      .arch = of<int>, .sm_count = of<int>, .shared_bytes = of<int>, .batch_invariant = of<bool>});
  compiles(Plan{.algorithm = of<std::string>,
                .target = of<Target>,
                .kernel = of<std::string>,
                .grid = of<std::array<i64, 3>>,
                .threads = of<int>,
                .shared_bytes = of<int>,
                .workspace_bytes = of<i64>,
                .dependent_launch = of<bool>,
                .notes = of<std::vector<std::string>>});
}

TEST(Released, StructsKeepTheirDefaults) {
  EXPECT_TRUE([](const StepOptions& a) {
    return a.pad_slot_id == -1 && a.cache_steps == 0 && !a.disable_state_update && !a.enable_pdl &&
           !a.early_state_load;
  }({}));
  EXPECT_TRUE([](const StateStorage& a) { return a.philox_rounds == 10; }({}));
  EXPECT_TRUE([](const PrefillOptions& a) { return a.pad_slot_id == -1; }({}));
  EXPECT_TRUE([](const OutputNorm& a) { return a.eps == 1e-6 && a.gate_activation == "silu"; }({}));
  EXPECT_TRUE([](const GatedRmsNormArgs& a) {
    return a.eps == 1e-6 && a.activation == "silu" && !a.norm_before_gate && !a.enable_pdl;
  }({}));
  EXPECT_TRUE([](const SelectiveStateUpdateArgs& a) {
    return a.algorithm == "auto" && !a.dt_softplus;
  }({}));
  EXPECT_TRUE(
      [](const Mamba2LayerStepArgs& a) { return a.algorithm == "auto" && !a.dt_softplus; }({}));
  EXPECT_TRUE([](const SsdPrefillArgs& a) { return a.algorithm == "auto" && !a.dt_softplus; }({}));
  EXPECT_TRUE([](const DeltaRuleGates& a) { return a.beta_scale == 1 && !a.use_qk_l2norm; }({}));
  EXPECT_TRUE([](const GatedDeltaRulePrefillArgs& a) { return a.algorithm == "auto"; }({}));
  EXPECT_TRUE([](const GatedDeltaRuleLayerStepArgs& a) {
    return a.algorithm == "auto" && !a.interleaved;
  }({}));
  EXPECT_TRUE([](const PagedAttentionArgs& a) {
    return a.kv_layout == "NHD" && std::get<double>(a.q_scale) == 1.0 &&
           std::get<double>(a.k_scale) == 1.0 && std::get<double>(a.v_scale) == 1.0 &&
           std::get<double>(a.out_scale) == 1.0 && a.algorithm == "auto" && !a.enable_pdl;
  }({}));
  EXPECT_TRUE([](const AppendKvArgs& a) {
    return a.pad_slot_id == -1 && a.kv_layout == "NHD" && std::get<double>(a.k_scale) == 1.0 &&
           std::get<double>(a.v_scale) == 1.0 && !a.enable_pdl;
  }({}));
  EXPECT_TRUE([](const ResetStatesArgs& a) { return a.pad_slot_id == -1; }({}));
  EXPECT_TRUE([](const CopyStatesArgs& a) { return a.pad_slot_id == -1; }({}));
  EXPECT_TRUE([](const LogSizes& a) { return a.element_bytes == 2 && a.length == 8; }({}));
  EXPECT_TRUE([](const FlushArgs& a) { return a.pad_slot_id == -1 && a.philox_rounds == 10; }({}));
  EXPECT_TRUE([](const Target& a) {
    return a.arch == 0 && a.sm_count == 0 && a.shared_bytes == 0 && !a.batch_invariant;
  }({}));
  EXPECT_TRUE([](const Plan& a) {
    return a.threads == 0 && a.shared_bytes == 0 && a.workspace_bytes == 0 && !a.dependent_launch;
  }({}));
}

template <class Args>
using Run = void (*)(const Args&, Stream);

template <class... Args>
void keep_their_functions(Run<Args>... /*run*/) {
  using Wanted = const std::optional<Target>&;
  compiles(static_cast<Plan (*)(const Args&, Wanted)>(explain)...);
  compiles(static_cast<std::vector<std::string> (*)(const Args&, Wanted)>(precompile)...);
}

TEST(Released, OperationsKeepTheirFunctions) {
  keep_their_functions(selective_state_update, mamba2_layer_step, ssd_prefill,
                       gated_delta_rule_update, gated_delta_rule_prefill,
                       gated_delta_rule_layer_step, causal_conv1d_update, causal_conv1d_prefill,
                       gated_rms_norm, paged_attention, append_kv, reset_states, copy_states,
                       flush);
  EXPECT_EQ(log_shape({"mamba2", 4, 16, 32, 2}), (std::array<i64, 3>{2, 9, 112}));
}

}  // namespace
}  // namespace plait
