// Checks a layer's weights and options.
#include "ops/common/layer/checks.h"
#include "ops/conv/checks.h"
#include "ops/delta/checks.h"
#include "ops/mamba/checks.h"
#include "ops/norm/checks.h"
#include "ops/pool/objects.h"
#include "ops/pool/views.h"

namespace plait {
namespace {

int checked_size(const char* name, i64 size, i64 most) {
  require_value(name, size, 1, most);
  return static_cast<int>(size);
}

// The sizes in `config` are set, but for the heads, which `A` has.
void check_convolution(const LayerOptions& a, const char* A_name, const char* groups,
                       LayerData& layer) {
  pool::step::Config& c = layer.config;
  Tensor& weight = layer.conv.weight;
  layer.conv = {a.conv_weight, a.conv_bias, {}, {}};
  if (weight.rank == 3 && weight.shape[1] == 1) {
    weight.rank = 2;
    weight.shape[1] = weight.shape[2];
    weight.strides[1] = weight.strides[2];
  }
  require_rank("conv_weight", weight, 2, 2, "[channels, width] or [channels, 1, width]");
  require_rank(A_name, layer.A, 1, 1, "[heads]");
  const i64 heads = layer.A.shape[0];
  require_size(A_name, "heads", heads, 1, step::max_channels / c.head_dim);
  const i64 pair = 2L * c.dstate;
  const i64 shared = weight.shape[0] - heads * c.head_dim;
  if (shared < pair || shared % pair != 0 || heads % (shared / pair) != 0) {
    fail<ValueError>("conv_weight has ", weight.shape[0], " channels; expected ",
                     heads * c.head_dim, " + ", pair, " * ", groups, ", which divide the ", heads,
                     " heads");
  }
  require_size("conv_weight", "channels", weight.shape[0], 1, step::max_channels);
  layer.groups = static_cast<int>(shared / pair);
  c.heads_per_group = static_cast<int>(heads / layer.groups);

  static constexpr std::array dtypes{"float32", "bfloat16", "float16"};
  c.input = a.dtype ? float_dtypes.begin()[choose("dtype", *a.dtype, dtypes)] : weight.dtype;
  conv::Config filter{};
  layer.conv.activation = a.conv_activation;
  const conv::Filter views =
      conv::check_filter(layer.conv, layer::names, c.input, weight.shape[0], layer.checker, filter);
  if (filter.silu) layer.conv.activation = "silu";  // The caller's text may not last.
  layer.weights.conv = views.weight;
  layer.weights.conv_bias = views.bias;
  c.conv_weight = filter.weight;
  c.conv_bias = filter.bias;
  c.silu = filter.silu;
  c.history = filter.history;
  layer.device = layer.checker.device();
}

// `size` is that of a norm group.
void check_output_norm(const LayerOptions& a, i64 size, LayerData& layer) {
  pool::step::Config& c = layer.config;
  const bool sigmoid = norm::is_sigmoid("gate_activation", a.gate_activation.value_or("silu"));
  layer.norm = {a.norm_weight, a.norm_eps, sigmoid ? "sigmoid" : "silu",
                a.norm_before_gate.value_or(c.delta_rule)};
  if (!a.norm_weight) size = c.head_dim;
  norm::check_group_size("norm_group_size", size, layer.rows());
  const Axis axis = c.delta_rule ? Axis{"value_dim", size} : Axis{"heads * head_dim", layer.rows()};
  layer.weights.norm =
      layer.checker.input("norm_weight", layer.norm.weight, {DType::float32, c.input}, {axis});
  if (a.norm_weight) require_contiguous_rows("norm_weight", *a.norm_weight);
  layer.weights.norm.stride[0] = c.delta_rule ? 0 : size * size_of(dtype_of(a.norm_weight));
  layer.weights.eps = require_positive("norm_eps", a.norm_eps);
  c.norm = {.input = c.input,
            .weight = dtype_of(a.norm_weight),
            .size = static_cast<int>(size),
            .gated = a.gate_activation.has_value(),
            .sigmoid = sigmoid,
            .norm_first = *layer.norm.before_gate,
            .normed = a.norm_weight.has_value(),
            .aligned = false,
            .lanes = 0};
}

Layer finished(std::shared_ptr<LayerData> layer) {
  pool::step::Config& c = layer->config;
  const pool::step::Weights& w = layer->weights;
  c.A = layer->A.dtype;
  c.D = dtype_of(layer->D);
  c.dt_bias = dtype_of(layer->dt_bias);
  const auto in_fours = [](const char* data, DType dtype) {
    return reinterpret_cast<std::uintptr_t>(data) % greater(4 * size_of(dtype), 1) == 0;
  };
  c.aligned = c.head_dim % 4 == 0 && c.dstate % 4 == 0 && in_fours(w.conv_bias.data, c.conv_bias) &&
              in_fours(w.norm.data, c.norm.weight) &&
              w.conv_bias.stride[0] == size_of(c.conv_bias) &&
              reinterpret_cast<std::uintptr_t>(w.conv.data) % 16 == 0 &&
              w.conv.stride[0] == i64{c.width()} * size_of(c.conv_weight);
  return {std::move(layer)};
}

template <class Args>
std::shared_ptr<LayerData> delta_rule_layer(const Args& a, bool per_channel,
                                            std::optional<double> lower_bound) {
  auto layer = std::make_shared<LayerData>();
  pool::step::Config& c = layer->config;
  c.delta_rule = true;
  c.per_channel = per_channel;
  c.head_dim = checked_size("value_dim", a.value_dim, mamba::max_head_dim);
  c.dstate = checked_size("key_dim", a.key_dim, step::max_dstate);
  layer->A = a.A_log;
  check_convolution(a.options, "A_log", "key heads", *layer);
  const step::Heads shape = delta::check_heads("the layer", layer->heads(), c.head_dim, "the layer",
                                               layer->groups, c.dstate);

  std::optional<Tensor>& bias = layer->dt_bias = a.dt_bias;
  if (per_channel && bias && bias->rank == 1 && bias->shape[0] == shape.heads.size * c.dstate)
    bias = pool::unflattened(*bias, c.dstate);
  pool::step::Weights& w = layer->weights;
  w.A = layer->checker.input("A_log", layer->A, float_dtypes, {shape.heads});
  w.dt_bias = layer->checker.input(
      "dt_bias", bias, float_dtypes,
      {shape.heads, {"key_dim", c.dstate, per_channel && bias && bias->rank > 1}});
  layer->gates = {.A_log = a.A_log,
                  .dt_bias = bias,
                  .lower_bound = lower_bound,
                  .beta_scale = a.beta_scale,
                  .scale = a.scale,
                  .use_qk_l2norm = a.use_qk_l2norm};
  delta::Gates numbers{};
  delta::check_numbers(layer->gates, c.dstate, true, numbers);
  w.lower_bound = numbers.lower_bound;
  w.beta_scale = numbers.beta_scale;
  w.scale = numbers.scale;
  c.l2_norm = a.use_qk_l2norm;
  c.bounded = lower_bound.has_value();
  check_output_norm(a.options, c.head_dim, *layer);
  return layer;
}

}  // namespace

Layer make_mamba2_layer(const Mamba2LayerArgs& args) {
  auto layer = std::make_shared<LayerData>();
  pool::step::Config& c = layer->config;
  layer->family = "Mamba-2";
  c.head_dim = checked_size("head_dim", args.head_dim, mamba::max_head_dim);
  c.dstate = checked_size("dstate", args.dstate, step::max_dstate);
  layer->A = args.A;
  layer->D = args.D;
  layer->dt_bias = args.dt_bias;
  layer->dt_limit = args.dt_limit;
  check_convolution(args.options, "A", "groups", *layer);

  pool::step::Weights& w = layer->weights;
  const DTypes dtypes{DType::float32, c.input};
  const Axis heads{"heads", layer->heads()};
  w.A = layer->checker.input("A", layer->A, dtypes, {heads});
  w.D = layer->checker.input("D", layer->D, dtypes,
                             {heads, {"head_dim", c.head_dim, args.D && args.D->rank > 1}});
  w.dt_bias = layer->checker.input("dt_bias", layer->dt_bias, dtypes, {heads, no_axis});
  w.step_size = mamba::check_step_rule(args.dt_softplus, args.dt_limit);
  require_companion("norm_group_size", args.norm_group_size.has_value(), "norm_weight",
                    args.options.norm_weight.has_value());
  check_output_norm(args.options, args.norm_group_size.value_or(c.heads_per_group * c.head_dim),
                    *layer);
  return finished(layer);
}

Layer make_gated_delta_net_layer(const GatedDeltaNetLayerArgs& args) {
  const auto layer = delta_rule_layer(args, false, {});
  layer->family = "Gated DeltaNet";
  layer->interleaved = args.interleaved;
  return finished(layer);
}

Layer make_kda_layer(const KdaLayerArgs& args) {
  const auto layer = delta_rule_layer(args, true, args.lower_bound);
  layer->family = "KDA";
  return finished(layer);
}

const LayerData& data_of(const char* name, const Layer& layer) {
  if (!layer.data) fail<ValueError>(name, " is empty; expected a layer that has been made");
  return *layer.data;
}

void require_like(const std::string& name, const LayerData& layer, const char* first_name,
                  const LayerData& first) {
  const auto text = [](const LayerData& each) {
    const pool::step::Config& c = each.config;
    return concat(each.family, " with ", each.heads(), " heads of ", c.head_dim, " x ", c.dstate,
                  " in ", each.groups, " groups and a convolution of width ", c.width(), ", on ",
                  to_string(each.device));
  };
  const auto sizes = [](const LayerData& each) {
    const pool::step::Config& c = each.config;
    return std::tuple(c.delta_rule, c.per_channel, c.heads_per_group, c.head_dim, c.dstate,
                      c.history, each.groups, each.device);
  };
  if (sizes(layer) != sizes(first))
    fail<ValueError>(name, " is ", text(layer), "; expected ", text(first), ", as ", first_name,
                     " is");
}

}  // namespace plait
