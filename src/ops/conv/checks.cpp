#include "ops/conv/checks.h"

namespace plait::conv {

Filter check_filter(const ConvFilter& filter, const Names& names, DType input, i64 channels,
                    Checker& checker, Config& c) {
  static constexpr std::array activations{"silu"};
  require_rank(names.weight, filter.weight, 2, 2, "[channels, width]");
  const Axis width{"width", filter.weight.shape[1]};
  require_size(names.weight, "width", width.size, 2, max_width);
  const i64 history = filter.history.value_or(width.size - 1);
  if (history < width.size - 1 || history > max_history) {
    fail<ValueError>(names.history, " is ", history, "; expected the width less one, ",
                     width.size - 1, ", to ", max_history);
  }
  if (filter.activation) choose(names.activation, *filter.activation, activations);
  const Axis axis{"channels", channels};
  const Filter views{checker.input(names.weight, filter.weight, float_dtypes, {axis, width}),
                     checker.input(names.bias, filter.bias, float_dtypes, {axis}),
                     static_cast<int>(channels)};
  require_contiguous_rows(names.weight, filter.weight);
  c.input = input;
  c.weight = filter.weight.dtype;
  c.bias = dtype_of(filter.bias);
  c.width = static_cast<int>(width.size);
  c.history = static_cast<int>(history);
  c.silu = filter.activation.has_value();
  return views;
}

void require_columns(const char* name, const Tensor& state, const Config& c) {
  if (state.shape[2] < c.history) {
    fail<ValueError>(name, " has ", state.shape[2], " columns; expected at least ", c.history,
                     ", the past inputs that it keeps");
  }
}

Pool check_pool(const Tensor& state, const std::optional<Tensor>& windows, const Names& names,
                i64 channels, const step::Protocol& s, Checker& checker, Config& c,
                step::Routing& p) {
  const Axis axis{"channels", channels};
  Pool pool{};
  pool.state = checker.state("conv_state", state, p.update_state,
                             {{"slots", p.slots}, axis, {"columns", state.shape[2]}});
  require_columns("conv_state", state, c);
  c.read = c.kept = state.dtype;
  if (s.accepted) {
    const i64 room = lesser<i64>(state.shape[2] - c.history + 1, max_batch);
    step::fit_tokens(s, "conv_state", "columns from its newest past input on", room, p);
    pool.most_accepted =
        static_cast<int>(p.source_columns > 1 ? lesser<i64>(room, p.source_columns) : room);
  }
  if (windows) {
    const auto [rows, steps] = step::check_snapshot_axes(names.windows, *windows, 2, s, p);
    pool.windows = checker.output(names.windows, *windows, {state.dtype},
                                  {rows, steps, axis, {"history", c.history}});
  }
  return pool;
}

}  // namespace plait::conv
