#include "ops/pool/inputs.h"

namespace plait::pool {
namespace {

using plait::step::LeadingAxes;

int ungated_width(const LayerData& layer) {
  return layer.channels() + (layer.config.delta_rule ? 0 : layer.heads());
}

// A tensor of rows, from which parts are taken by their first column and the columns between
// groups.
class Rows {
 public:
  Rows(const char* name, const Tensor& tensor, Axis width, DType dtype, const LeadingAxes& lead,
       Checker& checker)
      : view_(checker.input(name, tensor, {dtype}, {lead.sequences, lead.tokens, width})),
        size_(size_of(dtype)) {
    require_contiguous_rows(name, tensor);
  }

  View<3> part(i64 first, i64 between) const {
    return {view_.data + first * size_, {view_.stride[0], view_.stride[1], between * size_}};
  }

 private:
  View<3> view_;
  i64 size_;
};

void split_projection(const LayerData& layer, const Rows& rows, i64 width, bool has_z,
                      step::Inputs& to) {
  const step::Config& c = layer.config;
  const i64 group_rows = i64{c.heads_per_group} * c.head_dim;
  if (layer.interleaved) {
    const i64 between = width / layer.groups;
    to.C = rows.part(0, between);
    to.B = rows.part(c.dstate, between);
    to.x = rows.part(2L * c.dstate, between);
    to.z = rows.part(2L * c.dstate + group_rows, between);
    return;
  }
  const i64 first = has_z && !c.delta_rule ? layer.rows() : 0;
  to.B = rows.part(first + first_channel(c, layer.groups, 0, Part::B), c.dstate);
  to.C = rows.part(first + first_channel(c, layer.groups, 0, Part::C), c.dstate);
  to.x = rows.part(first + first_channel(c, layer.groups, 0, Part::x), group_rows);
  to.z = rows.part(c.delta_rule ? layer.channels() : 0, group_rows);
  if (!c.delta_rule) to.decay = rows.part(first + layer.channels(), c.heads_per_group);
}

void check_gate_inputs(const LayerData& layer, const LayerInputs& a, const LeadingAxes& lead,
                       Checker& checker, step::Inputs& to) {
  const step::Config& c = layer.config;
  const bool joined = a.ba && !a.b && !a.a && c.delta_rule && !c.per_channel;
  const bool apart = !a.ba && a.b.has_value() == c.delta_rule && a.a.has_value() == c.delta_rule;
  if (!joined && !apart) {
    const char* expected = c.per_channel ? "b and a" : "either ba, or b and a";
    const auto given = [](const std::optional<Tensor>& tensor) {
      return tensor ? "given" : "absent";
    };
    fail<ValueError>("ba is ", given(a.ba), ", b is ", given(a.b), " and a is ", given(a.a), "; a ",
                     layer.family, " layer expects ", c.delta_rule ? expected : "none of them");
  }
  const i64 heads = layer.heads();
  const i64 each = c.heads_per_group;
  if (joined) {
    const Rows ba("ba", *a.ba, {"2 * heads", 2 * heads}, c.input, lead, checker);
    to.beta = ba.part(0, layer.interleaved ? 2 * each : each);
    to.decay = ba.part(layer.interleaved ? each : heads, layer.interleaved ? 2 * each : each);
  } else if (c.delta_rule) {
    const i64 channels = c.per_channel ? c.dstate : 1;
    const Axis width{c.per_channel ? "heads * key_dim" : "heads", heads * channels};
    to.beta = Rows("b", *a.b, {"heads", heads}, c.input, lead, checker).part(0, each);
    to.decay = Rows("a", *a.a, width, c.input, lead, checker).part(0, each * channels);
  }
}

}  // namespace

bool holds_z(const LayerData& layer, const Tensor& projection) {
  return projection.shape[projection.rank - 1] != ungated_width(layer);
}

step::Inputs check_inputs(const LayerData& layer, const LayerInputs& given, const LeadingAxes& lead,
                          Checker& checker) {
  const step::Config& c = layer.config;
  const i64 width = given.projection.shape[given.projection.rank - 1];
  const bool has_z = holds_z(layer, given.projection);
  if (has_z && width != ungated_width(layer) + layer.rows()) {
    fail<ValueError>("projection has width ", width, "; expected ",
                     ungated_width(layer) + layer.rows(),
                     c.delta_rule ? " for q, k, v and z, or " : " for z, x, B, C and dt, or ",
                     ungated_width(layer), " without z");
  }
  step::Inputs views{};
  split_projection(layer,
                   Rows("projection", given.projection, {"width", width}, c.input, lead, checker),
                   width, has_z, views);
  check_gate_inputs(layer, given, lead, checker, views);

  require_only_one("z", given.z.has_value(), "a projection that holds z", has_z);
  require_companion("z", given.z.has_value(), "a gate_activation in the layer", c.norm.gated);
  if (!c.norm.gated) {
    views.z = {};
  } else if (given.z) {
    views.z = Rows("z", *given.z, {"heads * head_dim", layer.rows()}, c.input, lead, checker)
                  .part(0, i64{c.heads_per_group} * c.head_dim);
  } else if (!has_z) {
    fail<ValueError>(
        "z is absent, and the projection has no room for it; expected it in one or "
        "the other, or a layer without a gate_activation");
  }
  return views;
}

View<2> check_output(const LayerData& layer, const Tensor& out, const LeadingAxes& lead,
                     Checker& checker) {
  const View<3> view =
      checker.output("out", out, {layer.config.input},
                     {lead.sequences, lead.tokens, {"heads * head_dim", layer.rows()}});
  require_contiguous_rows("out", out);
  return {view.data, {view.stride[0], view.stride[1]}};
}

}  // namespace plait::pool
