#include "ops/common/step/checks.h"

#include <algorithm>
#include <limits>

namespace plait::step {
namespace {

// Returns the number of columns, which is 1 for a vector.
int check_slot_table(const char* name, const Tensor& table, Axis batch, Checker& checker,
                     Indices& indices) {
  require_rank(name, table, 1, 2, "[batch] or [batch, columns]");
  const Axis columns{"columns", table.rank == 2 ? table.shape[1] : 1, table.rank == 2};
  require_size(name, "columns", columns.size, 1, std::numeric_limits<int>::max());
  indices = checker.indices(name, table, batch, columns);
  return static_cast<int>(columns.size);
}

void check_slots(const StepOptions& a, Axis batch, Checker& checker, const Protocol& c,
                 Routing& p) {
  p.source_columns = p.destination_columns = 1;
  if (a.state_batch_indices) {
    p.source_columns =
        check_slot_table("state_batch_indices", *a.state_batch_indices, batch, checker, p.source);
  } else if (p.slots < batch.size) {
    fail<ValueError>("state has ", p.slots, " slots; without state_batch_indices, expected ",
                     "one for each of the ", batch.size, " sequences");
  }
  if (a.dst_state_batch_indices) {
    const char* name = "dst_state_batch_indices";
    require_only_one(name, true, "disable_state_update, which writes no slot",
                     a.disable_state_update);
    p.destination_columns =
        check_slot_table(name, *a.dst_state_batch_indices, batch, checker, p.destination);
    if (p.destination_columns > 1) fit_tokens(c, name, "columns", p.destination_columns, p);
  }
  p.path = checker.path(a.accepted_token_indices, c.accepted, batch);
  if (a.num_accepted_tokens) {
    p.accepted = checker.indices("num_accepted_tokens", *a.num_accepted_tokens, batch);
  }
}

void check_drafts(const StepOptions& a, Axis batch, Checker& checker, const Protocol& c,
                  Routing& p) {
  if (a.cache_steps < 0 || a.cache_steps > max_tokens) {
    fail<ValueError>("cache_steps is ", a.cache_steps, "; expected 0 to ", max_tokens);
  }
  if (a.cache_steps > 0) fit_tokens(c, "cache_steps", "steps", a.cache_steps, p);
  require_companion("intermediate_state_indices", a.intermediate_state_indices.has_value(),
                    "intermediate_states_buffer", c.snapshots);
  if (const auto& rows = a.intermediate_state_indices) {
    p.snapshot_rows = checker.indices("intermediate_state_indices", *rows, batch);
  }
  if (const auto& parents = a.retrieve_parent_token) {
    require_rank("retrieve_parent_token", *parents, 2, 2, "[batch, T]");
    p.parents = checker.indices("retrieve_parent_token", *parents, batch, {"T", parents->shape[1]});
    fit_tokens(c, "retrieve_parent_token", "columns", parents->shape[1], p);
  }
}

}  // namespace

LeadingAxes read_leading_axes(const std::optional<Tensor>& cu_seqlens, const char* name,
                              const Tensor& input, int rank, const char* inner) {
  const bool ragged = cu_seqlens.has_value();
  if (input.rank <= rank || input.rank > rank + (ragged ? 1 : 2)) {
    const std::string expected = ragged ? concat("[tokens, ", inner, "] with cu_seqlens")
                                        : concat("[batch, ", inner, "] or [batch, T, ", inner, ']');
    require_rank(name, input, rank + 1, rank + 1, expected.c_str());
  }
  if (cu_seqlens) {
    return {{"batch", packed_sequences("cu_seqlens", *cu_seqlens), false},
            {"tokens", input.shape[0]}};
  }
  const bool drafts = input.rank == rank + 2;
  const LeadingAxes lead{{"batch", input.shape[0]}, {"T", drafts ? input.shape[1] : 1, drafts}};
  require_size(name, "batch", lead.sequences.size, 0, max_batch);
  require_size(name, "tokens per sequence", lead.tokens.size, 0, max_tokens);
  return lead;
}

void fit_tokens(const Protocol& c, const char* name, const char* what, i64 width, Routing& p) {
  if (c.ragged) p.tokens = static_cast<int>(lesser<i64>(p.tokens, width));
  if (const int needed = greater(p.tokens, 1); width < needed) {
    fail<ValueError>(name, " has ", width, ' ', what, "; expected at least ", needed,
                     ", one for each token of a sequence");
  }
}

void check_routing(const StepOptions& options, const LeadingAxes& lead, i64 slots, Checker& checker,
                   Protocol& c, Routing& p) {
  require_companion("early_state_load", options.early_state_load, "enable_pdl", options.enable_pdl);
  c = {.indexed = options.state_batch_indices.has_value(),
       .redirected = options.dst_state_batch_indices.has_value(),
       .ragged = options.cu_seqlens.has_value(),
       .accepted = options.num_accepted_tokens.has_value(),
       .path = options.accepted_token_indices.has_value(),
       .snapshots = options.intermediate_states_buffer.has_value(),
       .tree = options.retrieve_parent_token.has_value(),
       .early = options.early_state_load,
       .scaled = false,
       .zero_pads = false,
       .log = 0,
       .tokens = 0};
  p.slots = slots;
  p.pad_slot_id = options.pad_slot_id;
  p.batch = static_cast<int>(lead.sequences.size);
  p.tokens = c.ragged ? max_tokens : static_cast<int>(lead.tokens.size);
  p.update_state = !options.disable_state_update;
  p.dependent = options.enable_pdl;
  p.packing = options.cu_seqlens
                  ? checker.packing("cu_seqlens", *options.cu_seqlens, lead.tokens.size)
                  : Packing{.offsets = {}, .tokens = 0, .sequences = p.batch};
  const Axis batch{"batch", lead.sequences.size};
  check_slots(options, batch, checker, c, p);
  check_drafts(options, batch, checker, c, p);
}

std::array<Axis, 2> check_snapshot_axes(const char* name, const Tensor& buffer, int rank,
                                        const Protocol& c, Routing& p) {
  require_rank(name, buffer, rank + 2, rank + 2, "[rows, steps], then the axes of one state");
  p.snapshot_capacity = buffer.shape[0];
  fit_tokens(c, name, "steps", buffer.shape[1], p);
  // Rows are then the slots read. With slot indices too, only the device knows those.
  if (p.snapshot_rows.bytes == 0 && !c.indexed && buffer.shape[0] < p.batch) {
    fail<ValueError>(name, " has ", buffer.shape[0], " rows; expected one for each of the ",
                     p.batch, " sequences");
  }
  return {{{"rows", buffer.shape[0]}, {"steps", buffer.shape[1]}}};
}

void check_recurrence(const StepOptions& options, const StateStorage& storage, const Tensor& state,
                      const LeadingAxes& lead, const Heads& shape, bool transposable,
                      Checker& checker, Config& c, Params& p) {
  const auto& [heads, groups, head_dim, dstate] = shape;
  p.state =
      checker.state("state", state, !options.disable_state_update,
                    {{"slots", state.shape[0]}, heads, head_dim, dstate},
                    {DType::float32, DType::bfloat16, DType::float16, DType::int16, DType::int8});
  c.transposed = transposable && is_transposed(state);
  require_contiguous_lines("state", state, c.transposed);
  check_routing(options, lead, state.shape[0], checker, c, p);
  require_companion(
      "num_accepted_tokens", c.accepted,
      "a state_batch_indices of shape [batch, columns], or a log",
      storage.log || (options.state_batch_indices && options.state_batch_indices->rank == 2));
  if (const auto& buffer = options.intermediate_states_buffer) {
    const char* name = "intermediate_states_buffer";
    const auto [rows, steps] = check_snapshot_axes(name, *buffer, state.rank - 1, c, p);
    p.snapshots =
        checker.output(name, *buffer, {state.dtype}, {rows, steps, heads, head_dim, dstate});
    require_contiguous_lines(name, *buffer, c.transposed);
  }

  c.state = state.dtype;
  c.head_dim = static_cast<int>(head_dim.size);
  c.dstate = static_cast<int>(dstate.size);
  c.heads_per_group = static_cast<int>(heads.size / groups.size);
  const View<4> pool = c.transposed ? transposed(p.state) : p.state;
  const View<5> snapshots = c.transposed ? transposed(p.snapshots) : p.snapshots;
  const int line = c.line_bytes();
  c.alignment = std::min({line & -line, row_alignment(pool), row_alignment(snapshots)});
  c.dense =
      c.head_dim == 1 || (pool.stride[2] == line && (!c.snapshots || snapshots.stride[3] == line));
  check_storage(storage, options, shape, checker, c, p);
}

}  // namespace plait::step
