#include "ops/states/flush/operation.h"

namespace plait::flush_log {
namespace {

// A log says what kind it is by its width. One that fits none is refused as the nearest.
step::LogKind kind_of(const Tensor& log, const Config& c) {
  using step::LogKind;
  const auto exceeds = [&](LogKind kind) {
    step::LogLayout layout = c.log_layout();
    layout.kind = kind;
    return log.shape[3] * size_of(c.input) > layout.entry_bytes();
  };
  if (!exceeds(LogKind::mamba2)) return LogKind::mamba2;
  return exceeds(LogKind::delta_rule) ? LogKind::kda : LogKind::delta_rule;
}

}  // namespace

Op::Problem Op::check(const Args& a) {
  require_rank("state", a.state, 4, 4, "[slots, heads, head_dim, dstate]");
  require_rank("log", a.log, 4, 4, "[slots, groups, 1 + length, width]");
  require_rank("state_batch_indices", a.state_batch_indices, 1, 1, "[requests]");
  const auto& shape = a.state.shape;
  const i64 groups = a.log.shape[1];
  require_size("state", "dstate", shape[3], 1, step::max_dstate);
  require_size("state", "head_dim", shape[2], 1, step::max_channels);
  require_size("state", "heads", shape[1], 1, step::max_channels / shape[2]);
  require_size("state_batch_indices", "length", a.state_batch_indices.shape[0], 0, max_batch);
  if (groups < 1 || shape[1] % groups != 0) {
    fail<ValueError>("log has ", groups, " groups; expected a divisor of the ", shape[1], " heads");
  }
  const step::Heads heads{
      {"heads", shape[1]}, {"groups", groups}, {"head_dim", shape[2]}, {"dstate", shape[3]}};
  const step::LeadingAxes lead{{"requests", a.state_batch_indices.shape[0]}, {"T", 1, false}};
  const StepOptions options{.state_batch_indices = a.state_batch_indices,
                            .pad_slot_id = a.pad_slot_id,
                            .num_accepted_tokens = a.num_accepted_tokens,
                            .accepted_token_indices = a.accepted_token_indices,
                            .enable_pdl = a.enable_pdl};
  const StateStorage storage{.log = a.log,
                             .state_scale = a.state_scale,
                             .rand_seed = a.rand_seed,
                             .philox_rounds = a.philox_rounds};

  Problem problem{};
  Config& c = problem.config;
  Checker checker;
  step::check_recurrence(options, storage, a.state, lead, heads, true, checker, c, problem.params);
  c.input = a.log.dtype;
  step::check_log(storage, heads, kind_of(a.log, c), checker, c, problem.params);
  problem.device = checker.device();
  problem.groups = static_cast<int>(groups);
  return problem;
}

}  // namespace plait::flush_log

namespace plait {
PLAIT_DEFINE_OPERATION(flush, flush_log::Op)
}
