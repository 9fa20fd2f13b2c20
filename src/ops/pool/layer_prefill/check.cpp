#include "ops/common/prefill/checks.h"
#include "ops/pool/inputs.h"
#include "ops/pool/layer_prefill/operation.h"
#include "ops/pool/verb.h"
#include "ops/pool/views.h"

namespace plait::pool::prefill {
namespace {

using Args = LayerPrefillArgs;

// Builds each operation's arguments from the layer's, and has it check them.
class Composer {
 public:
  Composer(const Args& args, Arena arena, Problem& problem)
      : a_(args),
        layer_(data_of("layer", args.layer)),
        c_(layer_.config),
        pool_(args.pool ? &data_of("pool", *args.pool) : nullptr),
        member_(pool_ != nullptr ? &pool_->member(args.layer) : nullptr),
        arena_(arena),
        problem_(problem) {}

  void compose() {
    check_own_arguments();
    if (layer_.interleaved) gather();
    const Tensor x = rows_of(c_.delta_rule ? inputs_.C : inputs_.x, layer_.channels());
    const Tensor mixed = arena_.take(c_.input, {tokens_, layer_.channels()});
    problem_.conv = conv_prefill::Op::check(
        {.x = x, .filter = filter(), .prefill = options_on(1), .out = mixed});
    scan(mixed, scan_options());
    if (c_.norm.gated || c_.norm.normed) normalise();
    problem_.own_bytes = arena_.used();
  }

 private:
  void check_own_arguments() {
    require_rank("projection", a_.inputs.projection, 2, 2, "[tokens, width]");
    tokens_ = a_.inputs.projection.shape[0];
    require_size("projection", "tokens", tokens_, 0, plait::prefill::max_tokens);
    const plait::step::LeadingAxes lead{no_axis, {"tokens", tokens_}};
    Checker checker = member_ != nullptr ? member_->checker : layer_.checker;
    inputs_ = check_inputs(layer_, a_.inputs, lead, checker);
    out_ = check_output(layer_, a_.out, lead, checker);
    packing_ = a_.query_start_loc ? checker.packing("query_start_loc", *a_.query_start_loc, tokens_)
                                  : Packing{{}, tokens_, 1};
    const auto slotted = [&](const char* name, const std::optional<Tensor>& tensor) {
      require_companion(name, tensor.has_value(), "pool", pool_ != nullptr);
      if (tensor) checker.add(name, *tensor, false);
    };
    slotted("state_batch_indices", a_.state_batch_indices);
    slotted("has_initial_state", a_.has_initial_state);
    slotted("checkpoint_offsets", a_.checkpoint_offsets);
    slotted("checkpoint_indices", a_.checkpoint_indices);
    if (pool_ != nullptr && !a_.state_batch_indices)
      require_slot_each("pool", *pool_, packing_.sequences);
    problem_.workspace = checker.workspace(a_.workspace);
    problem_.device = layer_.device;
    problem_.dependent = a_.enable_pdl;
    problem_.heads = layer_.heads();
  }

  Tensor rows_of(const View<3>& view, i64 width) const {
    return {view.data,
            c_.input,
            layer_.device,
            {tokens_, width},
            {view.stride[1] / greater(size_of(c_.input), 1), 1}};
  }

  ConvFilter filter() const {
    ConvFilter filter = layer_.conv;
    if (pool_ != nullptr) filter.history = pool_->layout.history;
    return filter;
  }

  void gather() {
    const i64 size = size_of(c_.input);
    const i64 rows = i64{c_.heads_per_group} * c_.head_dim;
    const std::array widths{
        i64{c_.dstate},           i64{c_.dstate},          rows,
        c_.norm.gated ? rows : 0, i64{c_.heads_per_group}, i64{c_.heads_per_group}};
    const std::array views{&inputs_.C, &inputs_.B,    &inputs_.x,
                           &inputs_.z, &inputs_.beta, &inputs_.decay};
    const i64 width = round_up<i64>(layer_.channels() + layer_.rows() + 2 * layer_.heads(), 8);
    auto* next = static_cast<char*>(arena_.take(c_.input, {tokens_, width}).data);
    Gather& p = problem_.gather.emplace(Gather{{}, static_cast<int>(tokens_), layer_.groups, true});
    for (std::size_t i = 0; i < views.size(); ++i) {
      const auto bytes = static_cast<int>(widths[i] * size);
      p.parts[i] = {*views[i], {next, {width * size}}, bytes};
      if (i < 4)
        p.aligned =
            p.aligned && row_alignment(*views[i]) == 16 && (views[i]->stride[2] | bytes) % 16 == 0;
      *views[i] = {next, {0, width * size, bytes}};
      next += i64{bytes} * layer_.groups;
    }
  }

  // On one of the pool's lists, in place.
  PrefillOptions options_on(int list) const {
    PrefillOptions options{.query_start_loc = a_.query_start_loc, .enable_pdl = a_.enable_pdl};
    if (pool_ == nullptr) return options;
    Tensor used = *member_->tensors[list];
    if (a_.checkpoint_offsets) options.checkpoint_states = used;
    if (!a_.state_batch_indices) {
      require_companion("checkpoint_offsets", a_.checkpoint_offsets.has_value(),
                        "state_batch_indices", false);
      used.shape[0] = packing_.sequences;
    }
    options.initial_states = options.final_states = used;
    options.has_initial_state = a_.has_initial_state;
    options.state_batch_indices = a_.state_batch_indices;
    options.pad_slot_id = pool_->pad_slot_id;
    options.checkpoint_offsets = a_.checkpoint_offsets;
    options.checkpoint_indices = a_.checkpoint_indices;
    return options;
  }

  PrefillOptions scan_options() {
    PrefillOptions options = options_on(0);
    if (pool_ == nullptr || (pool_->layout.length == 0 && !pool_->layout.scaled())) return options;
    const plait::prefill::Params& checked = problem_.conv.params;
    require_size("query_start_loc", "sequences and checkpoints",
                 i64{packing_.sequences} * (1 + checked.checkpoints), 0, max_batch);
    Slots& p = problem_.slots.emplace(Slots{format_of(*pool_),
                                            {},
                                            member_->memory,
                                            {},
                                            checked.source,
                                            checked.has_initial_state,
                                            checked.checkpoint_offsets,
                                            checked.checkpoint_slots,
                                            nullptr,
                                            packing_.sequences,
                                            checked.checkpoints,
                                            false});
    if (!pool_->layout.scaled()) return options;

    const Tensor copies =
        arena_.take(DType::float32, {p.items(), layer_.heads(), c_.head_dim, c_.dstate});
    const Tensor rows = arena_.take(DType::int32, {p.sequences, 1 + p.checkpoints});
    p.copies = {layer_.config, {}, p.items(), no_slot, layer_.groups, 0, nullptr};
    p.copies.layout.state = DType::float32;
    for (int axis = 0; axis < 4; ++axis) p.copies.strides.state[axis] = 4 * copies.strides[axis];
    p.copy_memory.state = static_cast<char*>(copies.data);
    p.rows = static_cast<int*>(rows.data);
    options.initial_states = options.final_states = copies;
    options.checkpoint_states.reset();
    options.pad_slot_id = no_slot;
    options.state_batch_indices = rows;
    options.state_batch_indices->rank = 1;
    if (options.checkpoint_indices) {
      options.checkpoint_indices = columns_of(rows, 1, p.checkpoints);
      options.checkpoint_indices->rank = a_.checkpoint_indices->rank;
    }
    return options;
  }

  void scan(const Tensor& mixed, const PrefillOptions& options) {
    const auto part = [&](Part which, int width, int size) {
      return unflattened(columns_of(mixed, first_channel(c_, layer_.groups, 0, which), width),
                         size);
    };
    const Tensor x = part(Part::x, layer_.rows(), c_.head_dim);
    const Tensor B = part(Part::B, layer_.groups * c_.dstate, c_.dstate);
    const Tensor C = part(Part::C, layer_.groups * c_.dstate, c_.dstate);
    const Tensor out = unflattened(a_.out, c_.head_dim);
    const Tensor decay =
        rows_of(inputs_.decay, i64{layer_.heads()} * (c_.per_channel ? c_.dstate : 1));
    if (c_.delta_rule) {
      DeltaRuleGates gates = layer_.gates;
      gates.a = c_.per_channel ? unflattened(decay, c_.dstate) : decay;
      gates.b = rows_of(inputs_.beta, layer_.heads());
      problem_.scan = delta_prefill::Op::check({.q = C,
                                                .k = B,
                                                .v = x,
                                                .gates = gates,
                                                .prefill = options,
                                                .out = out,
                                                .algorithm = a_.algorithm,
                                                .max_query_len = a_.max_query_len});
      return;
    }
    problem_.scan = ssd::Op::check({.x = x,
                                    .dt = decay,
                                    .A = layer_.A,
                                    .B = B,
                                    .C = C,
                                    .D = layer_.D,
                                    .dt_bias = layer_.dt_bias,
                                    .dt_softplus = layer_.weights.step_size.softplus,
                                    .dt_limit = layer_.dt_limit,
                                    .prefill = options,
                                    .out = out,
                                    .algorithm = a_.algorithm,
                                    .max_query_len = a_.max_query_len});
  }

  void normalise() {
    const auto by_weight = [&](const Tensor& rows) {
      return c_.delta_rule ? unflattened(rows, c_.head_dim) : rows;
    };
    const Tensor y = by_weight(a_.out);
    GatedRmsNormArgs args{.x = y,
                          .weight = layer_.norm.weight,
                          .group_size = c_.norm.size,
                          .eps = layer_.norm.eps,
                          .activation = layer_.norm.gate_activation,
                          .norm_before_gate = c_.norm.norm_first,
                          .out = y,
                          .enable_pdl = a_.enable_pdl};
    if (c_.norm.gated) args.z = by_weight(rows_of(inputs_.z, layer_.rows()));
    problem_.norm = norm::Op::check(args);
    problem_.norm->config.normed = c_.norm.normed;
    if (!c_.norm.gated || (!a_.state_batch_indices && !a_.query_start_loc)) return;
    problem_.pads = {packing_,
                     problem_.conv.params.source,
                     pool_ != nullptr ? pool_->slots : 0,
                     pool_ != nullptr ? pool_->pad_slot_id : 0,
                     {out_.data, {out_.stride[1]}},
                     layer_.rows() * size_of(c_.input)};
  }

  const Args& a_;
  const LayerData& layer_;
  const step::Config& c_;
  const PoolData* pool_;
  const PoolData::Member* member_;
  Arena arena_;
  Problem& problem_;
  i64 tokens_ = 0;
  step::Inputs inputs_{};
  View<2> out_{};
  Packing packing_{};
};

}  // namespace

Problem Op::check(const Args& a) {
  const Device device = data_of("layer", a.layer).device;
  Problem problem{};
  // Only this tells whether the workspace has room.
  Composer(a, Arena::nowhere(device), problem).compose();
  if (problem.workspace.data != nullptr && problem.workspace.bytes >= problem.own_bytes) {
    Composer(a, {problem.workspace.data, device}, problem).compose();
    const Workspace rest{problem.workspace.data + problem.own_bytes,
                         problem.workspace.bytes - problem.own_bytes};
    std::visit([&](auto& scan) { scan.workspace = rest; }, problem.scan);
  }
  problem.algorithm = std::visit([](const auto& scan) { return scan.algorithm; }, problem.scan);
  return problem;
}

}  // namespace plait::pool::prefill

namespace plait {
PLAIT_DEFINE_OPERATION(layer_prefill, pool::prefill::Op)
}
