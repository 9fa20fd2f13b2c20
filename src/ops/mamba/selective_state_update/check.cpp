#include <limits>

#include "core/checks.h"
#include "ops/mamba/checks.h"
#include "ops/mamba/selective_state_update/operation.h"

namespace plait::ssu {
namespace {

using Args = SelectiveStateUpdateArgs;

using mamba::max_channels;
using mamba::max_head_dim;

// The call's axes. Those it does not have are marked absent, so one list of axes fits every layout.
struct Shape {
  Axis slots, sequences, tokens, heads, groups, head_dim, dstate;
};

Shape read_shape(const Args& a) {
  require_rank("state", a.state, 3, 4, "[slots, heads, head_dim, dstate] or [slots, dim, dstate]");
  const bool headed = a.state.rank == 4;
  const int inner = a.state.rank - 2;
  Shape s{};
  s.slots = {"slots", a.state.shape[0]};
  s.heads = {"heads", headed ? a.state.shape[1] : 1, headed};
  s.head_dim = {headed ? "head_dim" : "dim", a.state.shape[inner]};
  s.dstate = {"dstate", a.state.shape[inner + 1]};
  require_size("state", "dstate", s.dstate.size, 1, max_dstate);
  require_size("state", s.head_dim.name, s.head_dim.size, 1, max_channels);
  require_size("state", "heads", s.heads.size, 1, max_channels / s.head_dim.size);

  if (a.cu_seqlens) {
    require_rank(
        "x", a.x, inner + 1, inner + 1,
        headed ? "[tokens, heads, head_dim] with cu_seqlens" : "[tokens, dim] with cu_seqlens");
    s.sequences = {"batch", packed_sequences("cu_seqlens", *a.cu_seqlens), false};
    s.tokens = {"tokens", a.x.shape[0]};
  } else {
    require_rank("x", a.x, inner + 1, inner + 2,
                 headed ? "[batch, heads, head_dim] or [batch, T, heads, head_dim]"
                        : "[batch, dim] or [batch, T, dim], as state has no head axis");
    const bool drafts = a.x.rank == inner + 2;
    s.sequences = {"batch", a.x.shape[0]};
    s.tokens = {"T", drafts ? a.x.shape[1] : 1, drafts};
    require_size("x", "batch", s.sequences.size, 0, max_batch);
    require_size("x", "tokens per sequence", s.tokens.size, 0, max_tokens);
  }

  require_rank("B", a.B, a.x.rank, a.x.rank,
               headed ? "the leading axes of x, then [groups, dstate]"
                      : "the leading axes of x, then [dstate]");
  s.groups = {"groups", headed ? a.B.shape[a.B.rank - 2] : 1, headed};
  mamba::check_groups(s.groups.size, s.heads.size);
  return s;
}

void check_operands(const Args& a, const Shape& s, Checker& checker, Problem& problem) {
  Params& p = problem.params;
  const Axis pool[] = {s.slots, s.heads, s.head_dim, s.dstate};
  p.state = a.disable_state_update ? checker.input("state", a.state, float_dtypes, pool)
                                   : checker.output("state", a.state, float_dtypes, pool);
  require_contiguous_rows("state", a.state);

  const Axis channels[] = {s.sequences, s.tokens, s.heads, s.head_dim};
  const Axis vectors[] = {s.sequences, s.tokens, s.groups, s.dstate};
  const DTypes like_x{a.x.dtype};
  const DTypes weights{DType::float32, a.x.dtype};
  p.x = checker.input("x", a.x, float_dtypes, channels);
  p.dt = checker.input("dt", a.dt, weights, channels);
  p.A = checker.input("A", a.A, weights, {s.heads, s.head_dim, s.dstate});
  p.B = checker.input("B", a.B, like_x, vectors);
  p.C = checker.input("C", a.C, like_x, vectors);
  p.D = checker.input("D", a.D, weights, {s.heads, s.head_dim});
  p.z = checker.input("z", a.z, like_x, channels);
  p.dt_bias = checker.input("dt_bias", a.dt_bias, weights, {s.heads, s.head_dim});
  p.out = checker.output("out", a.out, like_x, channels, {&a.x});

  // Mamba-1's one "head" is the whole model's width.
  if (s.heads.present && p.A.stride[1] == 0) {
    require_size("state", "head_dim", s.head_dim.size, 1, max_head_dim);
  }
}

// A sequence's tokens must fit the `width` columns that argument `name` has for them. Fixed lengths
// are refused here; packed ones, which only the device knows, are cut to fit.
void fit_tokens(const Args& a, const char* name, const char* what, i64 width, Params& p) {
  if (a.cu_seqlens) p.tokens = static_cast<int>(lesser<i64>(p.tokens, width));
  if (const int needed = greater(p.tokens, 1); width < needed) {
    fail<ValueError>(name, " has ", width, ' ', what, "; expected at least ", needed,
                     ", one for each token of a sequence");
  }
}

// Returns the number of columns, which is 1 for a vector.
int check_slot_table(const char* name, const Tensor& table, Axis batch, Checker& checker,
                     Indices& indices) {
  require_rank(name, table, 1, 2, "[batch] or [batch, columns]");
  const Axis columns{"columns", table.rank == 2 ? table.shape[1] : 1, table.rank == 2};
  require_size(name, "columns", columns.size, 1, std::numeric_limits<int>::max());
  indices = checker.indices(name, table, batch, columns);
  return static_cast<int>(columns.size);
}

void check_slots(const Args& a, const Shape& s, Checker& checker, Params& p) {
  const Axis batch{"batch", s.sequences.size};
  if (a.state_batch_indices) {
    p.source_columns =
        check_slot_table("state_batch_indices", *a.state_batch_indices, batch, checker, p.source);
  } else if (s.slots.size < batch.size) {
    fail<ValueError>("state has ", s.slots.size, " slots; without state_batch_indices, expected ",
                     "one for each of the ", batch.size, " sequences");
  }
  if (a.dst_state_batch_indices) {
    const char* name = "dst_state_batch_indices";
    if (a.disable_state_update) {
      fail<ValueError>(name, " was given with disable_state_update, which writes no slot; ",
                       "pass one or the other");
    }
    p.destination_columns =
        check_slot_table(name, *a.dst_state_batch_indices, batch, checker, p.destination);
    if (p.destination_columns > 1) fit_tokens(a, name, "columns", p.destination_columns, p);
  }
  require_companion("num_accepted_tokens", a.num_accepted_tokens.has_value(),
                    "a state_batch_indices of shape [batch, columns]",
                    a.state_batch_indices && a.state_batch_indices->rank == 2);
  if (a.num_accepted_tokens) {
    p.accepted = checker.indices("num_accepted_tokens", *a.num_accepted_tokens, batch);
  }
}

void check_drafts(const Args& a, const Shape& s, Checker& checker, Params& p) {
  const Axis batch{"batch", s.sequences.size};
  p.packing = a.cu_seqlens ? checker.packing("cu_seqlens", *a.cu_seqlens, s.tokens.size)
                           : Packing{.offsets = {}, .tokens = 0, .sequences = p.batch};
  if (a.cache_steps < 0 || a.cache_steps > max_tokens) {
    fail<ValueError>("cache_steps is ", a.cache_steps, "; expected 0 to ", max_tokens);
  }
  if (a.cache_steps > 0) fit_tokens(a, "cache_steps", "steps", a.cache_steps, p);

  const char* name = "intermediate_states_buffer";
  require_companion("intermediate_state_indices", a.intermediate_state_indices.has_value(), name,
                    a.intermediate_states_buffer.has_value());
  if (const auto& buffer = a.intermediate_states_buffer) {
    require_rank(name, *buffer, a.state.rank + 1, a.state.rank + 1,
                 "[rows, steps], then the axes of one state");
    p.snapshot_capacity = buffer->shape[0];
    p.snapshots = checker.output(
        name, *buffer, {a.state.dtype},
        {{"rows", buffer->shape[0]}, {"steps", buffer->shape[1]}, s.heads, s.head_dim, s.dstate});
    require_contiguous_rows(name, *buffer);
    fit_tokens(a, name, "steps", buffer->shape[1], p);
    // Rows are then the slots read. With slot indices too, only the device knows those.
    if (!a.intermediate_state_indices && !a.state_batch_indices && buffer->shape[0] < batch.size) {
      fail<ValueError>(name, " has ", buffer->shape[0], " rows; expected one for each of the ",
                       batch.size, " sequences");
    }
  }
  if (const auto& rows = a.intermediate_state_indices) {
    p.snapshot_rows = checker.indices("intermediate_state_indices", *rows, batch);
  }
  if (const auto& parents = a.retrieve_parent_token) {
    require_rank("retrieve_parent_token", *parents, 2, 2, "[batch, T]");
    p.parents = checker.indices("retrieve_parent_token", *parents, batch, {"T", parents->shape[1]});
    fit_tokens(a, "retrieve_parent_token", "columns", parents->shape[1], p);
  }
}

}  // namespace

Problem Op::check(const Args& a) {
  const Shape s = read_shape(a);
  Problem problem{};
  problem.algorithm = static_cast<Algorithm>(choose("algorithm", a.algorithm, algorithm_names));
  require_companion("early_state_load", a.early_state_load, "enable_pdl", a.enable_pdl);

  Params& p = problem.params;
  p.slots = s.slots.size;
  p.pad_slot_id = a.pad_slot_id;
  p.batch = static_cast<int>(s.sequences.size);
  p.tokens = a.cu_seqlens ? max_tokens : static_cast<int>(s.tokens.size);
  p.step = mamba::check_step_rule(a.dt_softplus, a.dt_limit);
  p.update_state = !a.disable_state_update;
  p.dependent = a.enable_pdl;
  p.source_columns = p.destination_columns = 1;

  Checker checker;
  check_operands(a, s, checker, problem);
  check_slots(a, s, checker, p);
  check_drafts(a, s, checker, p);
  problem.device = checker.device();
  problem.groups = static_cast<int>(s.groups.size);

  Config& c = problem.config;
  c.state = a.state.dtype;
  c.input = a.x.dtype;
  c.dt = a.dt.dtype;
  c.A = a.A.dtype;
  c.D = dtype_of(a.D);
  c.z = dtype_of(a.z);
  c.dt_bias = dtype_of(a.dt_bias);
  c.head_dim = static_cast<int>(s.head_dim.size);
  c.dstate = static_cast<int>(s.dstate.size);
  c.heads_per_group = static_cast<int>(s.heads.size / s.groups.size);
  c.tied = p.A.stride[2] == 0;
  c.indexed = a.state_batch_indices.has_value();
  c.redirected = a.dst_state_batch_indices.has_value();
  c.ragged = a.cu_seqlens.has_value();
  c.accepted = a.num_accepted_tokens.has_value();
  c.snapshots = a.intermediate_states_buffer.has_value();
  c.tree = a.retrieve_parent_token.has_value();
  c.early = a.early_state_load;
  const int row = c.row_bytes();
  c.alignment = std::min({row & -row, row_alignment(p.state), row_alignment(p.snapshots)});
  c.dense = c.head_dim == 1 ||
            (p.state.stride[2] == row && (!c.snapshots || p.snapshots.stride[3] == row));
  return problem;
}

}  // namespace plait::ssu
