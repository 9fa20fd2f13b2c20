// The checks of StateStorage.
#include "ops/common/step/checks.h"

#include "plait/states.h"

namespace plait::step {
namespace {

void check_scales(const StateStorage& a, const StepOptions& options, const Heads& shape,
                  Checker& checker, const Config& c, Params& p) {
  if (a.state_scale.has_value() != c.scaled) {
    fail<TypeError>("state has dtype ", to_string(c.state), c.scaled ? ", without" : ", with",
                    " state_scale; expected it with int16 and int8 states only");
  }
  const char* name = "intermediate_state_scales";
  const bool needed = c.scaled && c.snapshots;
  require_companion(name, a.intermediate_state_scales.has_value(),
                    "state_scale and intermediate_states_buffer", needed);
  require_companion("intermediate_states_buffer of integers", needed, name,
                    a.intermediate_state_scales.has_value());
  if (!c.scaled) return;
  if (c.transposed)
    fail<ValueError>(
        "state is stored as [K, V]; expected [V, K] with state_scale, which scales rows");
  const Axis axes[] = {{"slots", p.slots}, shape.heads, shape.head_dim};
  p.scales = checker.state("state_scale", *a.state_scale, p.update_state, axes, {DType::float32});
  if (!needed) return;
  const auto& buffer = options.intermediate_states_buffer->shape;
  p.snapshot_scales =
      checker.output(name, *a.intermediate_state_scales, {DType::float32},
                     {{"rows", buffer[0]}, {"steps", buffer[1]}, shape.heads, shape.head_dim});
}

void check_rounding(const StateStorage& a, Checker& checker, Config& c, Params& p) {
  if (!a.rand_seed) return;
  if (c.state == DType::float32) {
    fail<TypeError>(
        "state has dtype float32, which is not rounded; with rand_seed, expected bfloat16, "
        "float16, int16 or int8");
  }
  if (a.philox_rounds < 1 || a.philox_rounds > 16) {
    fail<ValueError>("philox_rounds is ", a.philox_rounds, "; expected 1 to 16");
  }
  p.seed =
      checker
          .input("rand_seed", *a.rand_seed, {DType::int64}, {{"seeds", 1, a.rand_seed->rank > 0}})
          .data;
  c.philox_rounds = static_cast<int>(a.philox_rounds);
}

// It keeps a group's offsets in 32 bits.
void require_small_group(const LogLayout& layout) {
  constexpr i64 most = i64{1} << 24;
  if (const i64 size = i64{layout.heads} * (layout.head_dim + 7 + 2 * layout.head_gates());
      size > most) {
    fail<ValueError>("log would have ", size, " numbers in a group's entry; expected at most ",
                     most);
  }
}

void check_log_routing(const Tensor& log, const StepOptions& options, Config& c, Params& p) {
  require_rank("log", log, 4, 4, "[slots, groups, 1 + length, width]");
  require_size("log", "1 + length", log.shape[2], 2, 1 + max_log);
  c.log = static_cast<int>(log.shape[2] - 1);
  fit_tokens(c, "log", "entries", c.log, p);
  require_only_one("log", true, "dst_state_batch_indices", c.redirected);
  require_only_one("log", true, "intermediate_states_buffer", c.snapshots);
  require_only_one("log", true, "disable_state_update", options.disable_state_update);
  require_size("state_batch_indices", "columns, with a log,", p.source_columns, 1, 1);
}

}  // namespace

void check_storage(const StateStorage& storage, const StepOptions& options, const Heads& shape,
                   Checker& checker, Config& c, Params& p) {
  c.scaled = is_scaled(c.state);
  check_scales(storage, options, shape, checker, c, p);
  check_rounding(storage, checker, c, p);
  if (storage.log) check_log_routing(*storage.log, options, c, p);
}

void check_log(const StateStorage& storage, const Heads& shape, LogKind kind, Checker& checker,
               Config& c, Params& p) {
  if (!storage.log) return;
  const Tensor& log = *storage.log;
  c.per_channel_log = kind == LogKind::kda;
  c.factored_log = kind == LogKind::mamba2;
  require_small_group(c.log_layout());
  const bool floats =
      c.input == DType::float32 || c.input == DType::bfloat16 || c.input == DType::float16;
  const i64 bytes = c.log_layout().entry_bytes();
  const Axis width{"log_shape's width", bytes / greater(size_of(c.input), 1)};
  const View<4> view = checker.output(
      "log", log, floats ? DTypes{c.input} : float_dtypes,
      {{"slots", p.slots}, {"groups", shape.groups.size}, {"1 + length", log.shape[2]}, width});
  require_contiguous_rows("log", log);
  if (view.stride[2] != bytes || row_alignment(view) < 16) {
    fail<ValueError>("log has entries ", view.stride[2], " bytes apart, aligned to ",
                     row_alignment(view), "; expected them to follow each other, aligned to 16");
  }
  p.log = {view.data, {view.stride[0], view.stride[1]}};
}

}  // namespace plait::step

namespace plait {

std::array<std::int64_t, 3> log_shape(const LogSizes& sizes) {
  const auto require = [](const char* name, i64 value, i64 most) {
    if (value < 1 || value > most) fail<ValueError>(name, " is ", value, "; expected 1 to ", most);
  };
  static constexpr std::array kinds{"mamba2", "delta_rule", "kda"};
  const auto kind = static_cast<step::LogKind>(choose("recurrence", sizes.recurrence, kinds));
  require("dstate", sizes.dstate, step::max_dstate);
  require("head_dim", sizes.head_dim, step::max_channels);
  require("heads", sizes.heads, step::max_channels / sizes.head_dim);
  require("length", sizes.length, step::max_log);
  if (sizes.groups < 1 || sizes.heads % sizes.groups != 0) {
    fail<ValueError>("groups is ", sizes.groups, "; expected a divisor of the ", sizes.heads,
                     " heads");
  }
  if (sizes.element_bytes != 2 && sizes.element_bytes != 4) {
    fail<ValueError>("the dtype has ", sizes.element_bytes,
                     " bytes; expected the inputs', so 2 or 4");
  }
  const step::LogLayout layout{static_cast<int>(sizes.heads / sizes.groups),
                               static_cast<int>(sizes.head_dim), static_cast<int>(sizes.dstate),
                               static_cast<int>(sizes.element_bytes), kind};
  step::require_small_group(layout);
  return {sizes.groups, 1 + sizes.length, layout.entry_bytes() / sizes.element_bytes};
}

}  // namespace plait
