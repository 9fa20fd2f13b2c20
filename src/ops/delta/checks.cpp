#include "ops/delta/checks.h"

#include <cmath>
#include <limits>

namespace plait::delta {
namespace {

constexpr i64 least_dim = 8, max_value_dim = 512;

}  // namespace

void check_numbers(const DeltaRuleGates& a, i64 key_dim, bool raw_beta, Gates& gates) {
  constexpr double most = std::numeric_limits<float>::max();
  const double bound = a.lower_bound.value_or(0);
  if (!(bound <= 0 && bound >= -most)) {
    fail<ValueError>("lower_bound is ", bound, "; expected a finite log decay, so 0 or less");
  }
  if (!(a.beta_scale > 0 && a.beta_scale <= 2)) {
    fail<ValueError>("beta_scale is ", a.beta_scale, "; expected more than 0, up to 2");
  }
  require_companion("beta_scale", a.beta_scale != 1, "b", raw_beta);
  const double scale = a.scale.value_or(1 / std::sqrt(key_dim));
  if (!(std::abs(scale) <= most))
    fail<ValueError>("scale is ", scale, "; expected a finite number");
  gates.lower_bound = static_cast<float>(bound);
  gates.beta_scale = static_cast<float>(a.beta_scale);
  gates.scale = static_cast<float>(scale);
}

step::Heads check_heads(const char* values, i64 heads, i64 value_dim, const char* keys,
                        i64 key_heads, i64 key_dim) {
  require_size(values, "value_dim", value_dim, least_dim, max_value_dim);
  require_size(keys, "key_dim", key_dim, least_dim, step::max_dstate);
  require_size(values, "heads", heads, 1, step::max_channels / value_dim);
  if (key_heads < 1 || heads % key_heads != 0) {
    fail<ValueError>(keys, " has ", key_heads, " key heads; expected a divisor of the ", heads,
                     " value heads");
  }
  return {
      {"heads", heads}, {"key_heads", key_heads}, {"value_dim", value_dim}, {"key_dim", key_dim}};
}

Gates check_gates(const DeltaRuleGates& gates, const step::LeadingAxes& lead,
                  const step::Heads& shape, Checker& checker, GateForm& form, bool raw) {
  const char* raw_a = raw ? "ba" : "a";
  form.raw_decay = raw || gates.a;
  form.raw_beta = raw || gates.b;
  form.linear = gates.alpha.has_value();
  form.bounded = gates.lower_bound.has_value();
  form.l2_norm = gates.use_qk_l2norm;
  require_only_one("ba", raw, gates.a ? "a" : "b", gates.a || gates.b);
  require_only_one("alpha", form.linear, "log_alpha", gates.log_alpha.has_value());
  require_only_one(raw_a, form.raw_decay, form.linear ? "alpha" : "log_alpha",
                   gates.alpha || gates.log_alpha);
  require_only_one(raw ? "ba" : "b", form.raw_beta, "beta", gates.beta.has_value());
  require_companion("A_log", gates.A_log.has_value(), "a", form.raw_decay);
  require_companion("dt_bias", gates.dt_bias.has_value(), "a", form.raw_decay);
  require_companion("lower_bound", form.bounded, "a", form.raw_decay);

  const char* name = gates.a ? "a" : "log_alpha";
  const std::optional<Tensor>* decay = gates.a ? &gates.a : &gates.log_alpha;
  if (form.linear) {
    name = "alpha";
    decay = &gates.alpha;
  }
  const std::optional<Tensor>& beta = gates.b ? gates.b : gates.beta;
  form.per_channel = decay->has_value() && (*decay)->rank > lead.rank() + 1;
  const auto channels = [&](bool present) { return Axis{"key_dim", shape.dstate.size, present}; };
  Gates views{};
  views.decay =
      checker.input(name, *decay, float_dtypes,
                    {lead.sequences, lead.tokens, shape.heads, channels(form.per_channel)});
  views.beta = checker.input(gates.b ? "b" : "beta", beta, float_dtypes,
                             {lead.sequences, lead.tokens, shape.heads});
  views.A_log = checker.input("A_log", gates.A_log, float_dtypes, {shape.heads});
  views.dt_bias = checker.input(
      "dt_bias", gates.dt_bias, float_dtypes,
      {shape.heads, channels(form.per_channel && gates.dt_bias && gates.dt_bias->rank > 1)});
  form.decay = dtype_of(*decay);
  form.beta = dtype_of(beta);
  form.A_log = dtype_of(gates.A_log);
  form.dt_bias = dtype_of(gates.dt_bias);
  check_numbers(gates, shape.dstate.size, form.raw_beta, views);
  return views;
}

}  // namespace plait::delta
