#include "ops/common/prefill/checks.h"

namespace plait::prefill {
namespace {

constexpr i64 max_checkpoints = 256;

void check_states(const PrefillOptions& a, Axis sequences, const StateAxes& state, Checker& checker,
                  Params& p) {
  const auto pool = [&](const char* name, const std::optional<Tensor>& tensor, DTypes dtypes,
                        bool indexed, bool written) {
    if (!tensor) return Pool{};
    Axis axes[] = {indexed ? Axis{"slots", tensor->shape[0]} : sequences, state[0], state[1],
                   state[2]};
    for (int axis = 1; axis < 4; ++axis) {
      if (axes[axis].size < 0) axes[axis].size = tensor->shape[axis];
    }
    const auto address = [](const std::optional<Tensor>& other) {
      return other ? &*other : nullptr;
    };
    const View<4> view = written
                             ? checker.output(name, *tensor, dtypes, axes,
                                              {address(a.initial_states), address(a.final_states)})
                             : checker.input(name, *tensor, dtypes, axes);
    return Pool{view, tensor->shape[0]};
  };
  const auto vector = [&](const char* name, const std::optional<Tensor>& tensor) {
    return tensor ? checker.indices(name, *tensor, sequences) : Indices{};
  };
  const bool sourced = a.state_batch_indices.has_value();
  const bool redirected = a.dst_state_batch_indices.has_value();
  require_companion("has_initial_state", a.has_initial_state.has_value(), "initial_states",
                    a.initial_states.has_value());
  require_companion("state_batch_indices", sourced, "initial_states or final_states",
                    a.initial_states || a.final_states);
  require_companion("dst_state_batch_indices", redirected, "final_states",
                    a.final_states.has_value());

  p.initial = pool("initial_states", a.initial_states, float_dtypes, sourced, false);
  p.final = pool("final_states", a.final_states, float_dtypes, sourced || redirected, true);
  p.checkpoint =
      a.final_states
          ? pool("checkpoint_states", a.checkpoint_states, {a.final_states->dtype}, true, true)
          : pool("checkpoint_states", a.checkpoint_states, float_dtypes, true, true);
  if (!a.checkpoint_states) p.checkpoint = p.final;
  p.source_slots = a.initial_states ? p.initial.slots : p.final.slots;
  p.pad_slot_id = a.pad_slot_id;
  p.source = vector("state_batch_indices", a.state_batch_indices);
  p.destination = vector("dst_state_batch_indices", a.dst_state_batch_indices);
  if (a.has_initial_state) {
    p.has_initial_state = checker.flags("has_initial_state", *a.has_initial_state, sequences);
  }
}

void check_checkpoints(const PrefillOptions& a, Axis sequences, Checker& checker, Params& p) {
  const bool wanted = a.checkpoint_offsets.has_value();
  const bool slotted = a.checkpoint_indices.has_value();
  const bool final_pool = a.final_states && (a.state_batch_indices || a.dst_state_batch_indices);
  require_companion("checkpoint_offsets", wanted, "checkpoint_indices", slotted);
  require_companion("checkpoint_indices", slotted, "checkpoint_offsets", wanted);
  require_companion("checkpoint_states", a.checkpoint_states.has_value(), "checkpoint_offsets",
                    wanted);
  require_companion("checkpoint_offsets", wanted,
                    "checkpoint_states, or a final_states pool with indices",
                    a.checkpoint_states || final_pool);
  if (!wanted || !slotted) return;

  const Tensor& offsets = *a.checkpoint_offsets;
  require_rank("checkpoint_offsets", offsets, 1, 2, "[sequences] or [sequences, checkpoints]");
  const Axis columns{"checkpoints", offsets.rank == 2 ? offsets.shape[1] : 1, offsets.rank == 2};
  require_size("checkpoint_offsets", "checkpoints", columns.size, 0, max_checkpoints);
  p.checkpoints = static_cast<int>(columns.size);
  p.checkpoint_offsets = checker.indices("checkpoint_offsets", offsets, sequences, columns);
  p.checkpoint_slots =
      checker.indices("checkpoint_indices", *a.checkpoint_indices, sequences, columns);
}

}  // namespace

void check_options(const PrefillOptions& options, i64 tokens, i64 sequences, const StateAxes& state,
                   Checker& checker, Params& p) {
  p.packing = options.query_start_loc
                  ? checker.packing("query_start_loc", *options.query_start_loc, tokens)
                  : Packing{.offsets = {},
                            .tokens = sequences > 0 ? tokens : 0,
                            .sequences = static_cast<int>(sequences)};
  p.dependent = options.enable_pdl;
  const Axis axis{"sequences", p.packing.sequences};
  check_states(options, axis, state, checker, p);
  check_checkpoints(options, axis, checker, p);
}

}  // namespace plait::prefill
