#include "ops/pool/inputs.h"
#include "ops/pool/layer_step/operation.h"
#include "ops/pool/views.h"

namespace plait::pool::step {
namespace {

using Args = LayerStepArgs;
using plait::step::LeadingAxes;

LeadingAxes leading_axes(const Args& a) {
  return plait::step::read_leading_axes(a.cu_seqlens, "projection", a.inputs.projection, 1,
                                        "width");
}

// The low bits of a view's address and strides.
template <int Rank>
u64 bits_of_view(const View<Rank>& view) {
  auto bits = reinterpret_cast<u64>(view.data);
  for (const i64 stride : view.stride) bits |= static_cast<u64>(stride);
  return bits;
}

void check_sequences(const Args& a, const PoolData& pool, const LeadingAxes& lead, Checker& checker,
                     Params& p) {
  const Axis batch{"batch", lead.sequences.size};
  if (a.state_batch_indices) {
    p.slots = checker.indices("state_batch_indices", *a.state_batch_indices, batch);
  } else {
    require_slot_each("pool", pool, batch.size);
  }
  p.most = pool.layout.max_tokens;
  if (a.cu_seqlens) {
    require_size("projection", "tokens", lead.tokens.size, 0, max_batch);
    p.packing = checker.packing("cu_seqlens", *a.cu_seqlens, lead.tokens.size);
  } else if (lead.tokens.size <= p.most) {
    p.packing = {{}, lead.tokens.size, static_cast<int>(batch.size)};
    p.most = static_cast<int>(lead.tokens.size);
  } else {
    fail<ValueError>("projection has ", lead.tokens.size, " tokens per sequence; expected at most ",
                     p.most, ", the pool's max_tokens");
  }
  if (const auto& parents = a.retrieve_parent_token) {
    require_rank("retrieve_parent_token", *parents, 2, 2, "[batch, T]");
    require_size("retrieve_parent_token", "T", parents->shape[1], a.cu_seqlens ? 1 : p.most,
                 max_batch);
    p.parents = checker.indices("retrieve_parent_token", *parents, batch, {"T", parents->shape[1]});
    p.most = static_cast<int>(lesser<i64>(p.most, parents->shape[1]));
  }
}

void check_logged(const Args& a, const LayerData& layer, const PoolData& pool, Logged& call) {
  const PoolData::Member& member = pool.member(a.layer);
  const LeadingAxes lead = leading_axes(a);
  require_companion("early_state_load", a.early_state_load, "enable_pdl", a.enable_pdl);
  Params& p = call.params;
  Checker checker = member.checker;
  p.inputs = check_inputs(layer, a.inputs, lead, checker);
  p.out = check_output(layer, a.out, lead, checker);
  check_sequences(a, pool, lead, checker, p);
  p.pool_slots = pool.slots;
  p.pad_slot_id = pool.pad_slot_id;
  p.groups = layer.groups;
  p.dependent = a.enable_pdl;
  p.early = a.early_state_load;
  p.memory = member.memory;
  p.strides = pool.strides;
  p.weights = layer.weights;
  p.seed = pool.seed();

  Config& c = call.config = layer.config;
  static_cast<Layout&>(c) = pool.layout;
  call.can_align = c.aligned;
  c.alignment = pool.alignment;
  c.dense = pool.strides.state[2] == i64{c.dstate} * size_of(c.state);
  c.philox_rounds = pool.philox_rounds;
  c.tree = a.retrieve_parent_token.has_value();
  const u64 ends = bits_of_view(p.inputs.z) | bits_of_view(p.out);
  const u64 all =
      ends | bits_of_view(p.inputs.B) | bits_of_view(p.inputs.C) | bits_of_view(p.inputs.x);
  c.aligned = c.aligned && (all & (4 * size_of(c.input) - 1)) == 0;
  c.norm.aligned =
      ((ends | bits_of_view(p.weights.norm)) & 15) == 0 && c.norm.size % c.norm.chunk() == 0;
}

// What both families' fused steps take.
template <class Fused>
Fused fused_args(const Args& a, const LayerData& layer, const PoolData& pool) {
  const auto& [state, window, log, scales] = pool.member(a.layer).tensors;
  if (a.retrieve_parent_token) {
    fail<ValueError>(
        "retrieve_parent_token was given, but the pool's log_length is 0, so no draft can be "
        "rejected; expected a pool with a log");
  }
  Fused fused{};
  fused.state = *state;
  fused.conv_state = *window;
  fused.projection = a.inputs.projection;
  fused.z = a.inputs.z;
  if (!layer.config.norm.gated && holds_z(layer, fused.projection)) {
    if (layer.interleaved)
      fail<ValueError>(
          "projection holds an interleaved z, which without a log needs a gate_activation");
    const i64 width = fused.projection.shape[fused.projection.rank - 1] - layer.rows();
    fused.projection =
        columns_of(fused.projection, layer.config.delta_rule ? 0 : layer.rows(), width);
  }
  fused.conv = layer.conv;
  fused.conv.history = pool.layout.history;
  fused.norm = layer.norm;
  fused.out = a.out;
  fused.step = {.state_batch_indices = a.state_batch_indices,
                .pad_slot_id = pool.pad_slot_id,
                .cu_seqlens = a.cu_seqlens,
                .cache_steps = pool.layout.max_tokens,
                .enable_pdl = a.enable_pdl,
                .early_state_load = a.early_state_load};
  fused.storage = {
      .state_scale = scales, .rand_seed = pool.rand_seed, .philox_rounds = pool.philox_rounds};
  fused.algorithm = a.algorithm;
  return fused;
}

void check_unlogged(const Args& a, const LayerData& layer, const PoolData& pool, Problem& problem) {
  Logged same{};
  check_logged(a, layer, pool, same);  // So that both kinds of pool refuse in the same words.
  if (layer.config.delta_rule) {
    auto fused = fused_args<GatedDeltaRuleLayerStepArgs>(a, layer, pool);
    fused.ba = a.inputs.ba;
    fused.interleaved = layer.interleaved;
    fused.gates = layer.gates;
    fused.gates.b = a.inputs.b;
    fused.gates.a =
        layer.config.per_channel ? unflattened(*a.inputs.a, layer.config.dstate) : a.inputs.a;
    problem.call = delta_layer::Op::check(fused);
    return;
  }
  auto fused = fused_args<Mamba2LayerStepArgs>(a, layer, pool);
  fused.A = layer.A;
  fused.D = layer.D;
  fused.dt_bias = layer.dt_bias;
  fused.dt_softplus = layer.weights.step_size.softplus;
  fused.dt_limit = layer.dt_limit;
  if (layer.norm.weight) fused.norm_group_size = layer.config.norm.size;
  problem.call = mamba2_layer::Op::check(fused);
}

// Calls `logged(call)`, or `fused(call, Op{})` with the operation that has checked it.
template <class WithLog, class Fused>
auto dispatch(const Problem& problem, WithLog logged, Fused fused) {
  if (const auto* call = std::get_if<0>(&problem.call)) return logged(*call);
  if (const auto* call = std::get_if<1>(&problem.call)) return fused(*call, mamba2_layer::Op{});
  return fused(std::get<2>(problem.call), delta_layer::Op{});
}

}  // namespace

Problem Op::check(const Args& a) {
  const LayerData& layer = data_of("layer", a.layer);
  const PoolData& pool = data_of("pool", a.pool);
  Problem problem{
      layer.device,
      static_cast<layer::Algorithm>(choose("algorithm", a.algorithm, layer::algorithm_names)),
      {}};
  if (pool.layout.length > 0) {
    check_logged(a, layer, pool, std::get<Logged>(problem.call));
  } else {
    check_unlogged(a, layer, pool, problem);
  }
  return problem;
}

layer::Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  return dispatch(
      problem,
      [&](const Logged& call) { return cached_plan(call, problem.algorithm, target, tune); },
      [&](const auto& call, auto op) { return op.plan(call, target, tune); });
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  return dispatch(
      problem, [&](const Logged& call) { return notes_of(call, target); },
      [&](const auto& call, auto op) { return op.notes(call, target); });
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& target) {
  std::vector<Problem> problems;
  const auto add = [&](const auto& calls) {
    for (const auto& call : calls) problems.push_back({problem.device, problem.algorithm, call});
  };
  dispatch(
      problem, [&](const Logged& call) { add(traffic_of(call)); },
      [&](const auto& call, auto op) { add(op.traffic(call, target)); });
  return problems;
}

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  dispatch(
      problem, [&](const Logged& call) { run_logged_on_cpu(call, plan); },
      [&](const auto& call, auto op) { op.run_on_cpu(call, plan); });
}

void Op::run_on_gpu(const Problem& problem, const layer::Schedule& plan, Stream stream) {
  const auto logged = [&](const Logged& call) {
    if (plan.is_one_launch()) return launch(plan, &call.params, problem.device, stream);
    Params p = call.params;
    p.dependent = true;  // So that it releases the second launch.
    launch(plan, &p, problem.device, stream);
    launch(plan.finish, &call.params, problem.device, stream);
  };
  dispatch(problem, logged, [&](const auto& call, auto op) { op.run_on_gpu(call, plan, stream); });
}

}  // namespace plait::pool::step

namespace plait {
PLAIT_DEFINE_OPERATION(layer_step, pool::step::Op)
}
