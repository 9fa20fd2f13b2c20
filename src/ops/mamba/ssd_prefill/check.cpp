#include "ops/mamba/checks.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "runtime/tensor_map.h"

namespace plait::ssd {
namespace {

using Args = SsdPrefillArgs;

constexpr i64 max_tokens = i64{1} << 30;
constexpr i64 max_checkpoints = 256;

struct Shape {
  Axis tokens, sequences, heads, groups, head_dim, dstate;
};

Shape read_shape(const Args& a) {
  require_rank("x", a.x, 3, 3, "[tokens, heads, head_dim]");
  require_rank("B", a.B, 3, 3, "[tokens, groups, dstate]");
  const auto& offsets = a.query_start_loc;
  const Shape s{
      .tokens = {"tokens", a.x.shape[0]},
      .sequences = {"sequences", offsets ? packed_sequences("query_start_loc", *offsets) : 1},
      .heads = {"heads", a.x.shape[1]},
      .groups = {"groups", a.B.shape[1]},
      .head_dim = {"head_dim", a.x.shape[2]},
      .dstate = {"dstate", a.B.shape[2]}};
  require_size("x", "tokens", s.tokens.size, 0, max_tokens);
  require_size("x", "head_dim", s.head_dim.size, 1, mamba::max_head_dim);
  require_size("x", "heads", s.heads.size, 1, mamba::max_channels / s.head_dim.size);
  require_size("B", "dstate", s.dstate.size, 1, mamba::max_dstate);
  mamba::check_groups(s.groups.size, s.heads.size);
  return s;
}

void check_operands(const Args& a, const Shape& s, Checker& checker, Params& p) {
  const Axis channels[] = {s.tokens, s.heads, s.head_dim};
  const Axis vectors[] = {s.tokens, s.groups, s.dstate};
  const DTypes like_x{a.x.dtype};
  const DTypes weights{DType::float32, a.x.dtype};
  p.x = checker.input("x", a.x, float_dtypes, channels);
  p.dt = checker.input("dt", a.dt, weights, {s.tokens, s.heads});
  p.A = checker.input("A", a.A, weights, {s.heads});
  p.B = checker.input("B", a.B, like_x, vectors);
  p.C = checker.input("C", a.C, like_x, vectors);
  if (a.D) require_rank("D", *a.D, 1, 2, "[heads] or [heads, head_dim]");
  p.D = checker.input("D", a.D, weights,
                      {s.heads, {"head_dim", s.head_dim.size, a.D && a.D->rank == 2}});
  p.z = checker.input("z", a.z, like_x, channels);
  p.dt_bias = checker.input("dt_bias", a.dt_bias, weights, {s.heads});
  p.out = checker.output("out", a.out, like_x, channels, {&a.x});
  p.packing = a.query_start_loc
                  ? checker.packing("query_start_loc", *a.query_start_loc, s.tokens.size)
                  : Packing{.offsets = {}, .tokens = s.tokens.size, .sequences = 1};
}

void check_states(const Args& a, const Shape& s, Checker& checker, Params& p) {
  const auto pool = [&](const char* name, const std::optional<Tensor>& tensor, DTypes dtypes,
                        bool indexed, bool written) {
    if (!tensor) return Pool{};
    require_rank(name, *tensor, 4, 4, "[sequences or slots, heads, head_dim, dstate]");
    const Axis axes[] = {indexed ? Axis{"slots", tensor->shape[0]} : s.sequences, s.heads,
                         s.head_dim, s.dstate};
    const auto address = [](const std::optional<Tensor>& other) {
      return other ? &*other : nullptr;
    };
    const View<4> view = written
                             ? checker.output(name, *tensor, dtypes, axes,
                                              {address(a.initial_states), address(a.final_states)})
                             : checker.input(name, *tensor, dtypes, axes);
    require_contiguous_rows(name, *tensor);
    return Pool{view, tensor->shape[0]};
  };
  const auto vector = [&](const char* name, const std::optional<Tensor>& tensor) {
    return tensor ? checker.indices(name, *tensor, s.sequences) : Indices{};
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
    p.has_initial_state = checker.flags("has_initial_state", *a.has_initial_state, s.sequences);
  }
}

void check_checkpoints(const Args& a, const Shape& s, Checker& checker, Params& p) {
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
  p.checkpoint_offsets = checker.indices("checkpoint_offsets", offsets, s.sequences, columns);
  p.checkpoint_slots =
      checker.indices("checkpoint_indices", *a.checkpoint_indices, s.sequences, columns);
}

void describe_layout(Problem& problem) {
  const Params& p = problem.params;
  const Config& c = problem.config;
  problem.alignment = 16;
  problem.mappable = true;
  const auto include = [&](const View<3>& view, const std::array<i64, 3>& shape) {
    if (shape[2] > 1 && view.stride[2] != size_of(c.input) && shape[0] > 0) problem.strided = true;
    problem.alignment = lesser(problem.alignment, row_alignment(view));
    problem.mappable = problem.mappable && fits_tensor_map(view, shape);
  };
  include(p.x, problem.channel_shape());
  include(p.B, problem.vector_shape());
  include(p.C, problem.vector_shape());
  include(p.out, problem.channel_shape());
  if (c.z != DType::none) include(p.z, problem.channel_shape());
  problem.paired =
      row_alignment(p.initial.view) >= 2 * size_of(c.initial) &&
      lesser(row_alignment(p.final.view), row_alignment(p.checkpoint.view)) >= 2 * size_of(c.kept);
}

}  // namespace

Problem Op::check(const Args& a) {
  const Shape s = read_shape(a);
  Problem problem{};
  problem.algorithm = static_cast<Algorithm>(choose("algorithm", a.algorithm, algorithm_names));
  problem.params.step = mamba::check_step_rule(a.dt_softplus, a.dt_limit);

  Checker checker;
  check_operands(a, s, checker, problem.params);
  check_states(a, s, checker, problem.params);
  check_checkpoints(a, s, checker, problem.params);
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();
  problem.heads = static_cast<int>(s.heads.size);
  problem.groups = static_cast<int>(s.groups.size);

  Config& c = problem.config;
  c.input = a.x.dtype;
  c.dt = a.dt.dtype;
  c.A = a.A.dtype;
  c.D = dtype_of(a.D);
  c.z = dtype_of(a.z);
  c.dt_bias = dtype_of(a.dt_bias);
  c.initial = dtype_of(a.initial_states);
  c.kept = dtype_of(a.final_states ? a.final_states : a.checkpoint_states);
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.dstate = static_cast<int>(s.dstate.size);
  c.heads_per_group = problem.heads / problem.groups;
  describe_layout(problem);
  return problem;
}

}  // namespace plait::ssd
