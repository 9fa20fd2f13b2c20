#include "core/checks.h"
#include "ops/states/copy_states/operation.h"
#include "ops/states/layout.h"

namespace plait::copy {
namespace {

void check_source(const Tensor& source, const Tensor& pool, std::size_t index, Checker& checker) {
  require_rank("sources", source, pool.rank, pool.rank, "as many axes as its pool");
  if (source.dtype != pool.dtype) {
    fail<TypeError>("sources[", index, "] has dtype ", to_string(source.dtype), "; expected ",
                    to_string(pool.dtype), ", like pools[", index, ']');
  }
  if (!std::equal(&pool.shape[1], &pool.shape[1] + pool.rank - 1, &source.shape[1])) {
    fail<ValueError>("sources[", index, "] has shape ", shape_text(source),
                     "; expected slots like those of pools[", index, "], of shape ",
                     shape_text(pool));
  }
  checker.add("sources", source, false);
}

Copy window_copy(Tensor pool) {
  --pool.rank;
  const i64 steps = pool.shape[pool.rank];
  const i64 stride = steps > 1 ? pool.strides[pool.rank] * size_of(pool.dtype) : 0;
  const auto [to, from] = states::flatten(pool, pool, stride);
  return {to, from, steps, stride, true, 0};
}

void check_pools(const CopyStatesArgs& a, Checker& checker, Params& p) {
  const std::size_t count = a.pools.size() + a.conv_pools.size() + 2 * a.logs.size();
  if (count < 1 || count > max_pools) {
    fail<ValueError>(
        "pools and conv_pools have ", count, " tensors in all; expected 1 to ", max_pools,
        ", of which a log counts as two. Layers stacked in one buffer can go as one pool");
  }
  if (!a.sources.empty() && a.sources.size() != a.pools.size()) {
    fail<ValueError>("sources has ", a.sources.size(),
                     " tensors; expected none, or one for each of the ", a.pools.size(), " pools");
  }
  for (std::size_t i = 0; i < a.pools.size(); ++i) {
    const Tensor& pool = a.pools[i];
    require_rank("pools", pool, 2, Tensor::max_rank, "[slots, ...] with 2 to 6 axes");
    checker.add("pools", pool, true);
    if (!a.sources.empty()) check_source(a.sources[i], pool, i, checker);
    const auto [to, from] = states::flatten(pool, a.sources.empty() ? pool : a.sources[i]);
    p.copies[p.count++] = {to, from, 1, 0, false, 0};
  }
  for (const Tensor& pool : a.conv_pools) {
    require_rank("conv_pools", pool, 2, Tensor::max_rank, "[slots, ..., window] with 2 to 6 axes");
    checker.add("conv_pools", pool, true);
    p.copies[p.count++] = window_copy(pool);
    if (a.conv_history)
      require_size("conv_pools", "a window of", pool.shape[pool.rank - 1], *a.conv_history,
                   max_batch);
  }
}

void check_logs(const CopyStatesArgs& a, Checker& checker, Params& p) {
  require_only_one("logs", !a.logs.empty(), "sources", !a.sources.empty());
  if (!a.logs.empty()) require_size("src_indices", "columns, with logs,", p.columns, 1, 1);
  for (const Tensor& log : a.logs) {
    const auto [cursors, entries] = states::split_log("logs", log);
    checker.add("logs", log, true);
    const auto add = [&](const Tensor& part, i64 length) {
      const auto [to, from] = states::flatten(part, part);
      p.copies[p.count++] = {to, from, 1, 0, false, static_cast<int>(length)};
    };
    add(cursors, entries.shape[2]);
    add(entries, 0);
  }
}

void check_path(const CopyStatesArgs& a, Axis requests, Checker& checker, Params& p) {
  p.path = checker.path(a.accepted_token_indices, a.num_accepted_tokens.has_value(), requests);
  const bool needed = p.path.columns > 0 && !a.conv_pools.empty();
  require_companion("conv_history", a.conv_history.has_value(),
                    "conv_pools and accepted_token_indices", needed);
  require_companion("accepted_token_indices for conv_pools", needed, "conv_history",
                    a.conv_history.has_value());
  if (needed && (*a.conv_history < 1 || *a.conv_history > 32)) {
    fail<ValueError>("conv_history is ", *a.conv_history, "; expected 1 to 32");
  }
  p.history = static_cast<int>(a.conv_history.value_or(0));
}

}  // namespace

Problem Op::check(const Args& a) {
  Checker checker;
  Params p{};
  check_pools(a, checker, p);
  const Tensor& table = a.src_indices;
  require_rank("src_indices", table, 1, 2, "[requests] or [requests, columns]");
  const Axis requests{"requests", table.shape[0]};
  const Axis columns{"columns", table.rank == 2 ? table.shape[1] : 1, table.rank == 2};
  require_size("src_indices", "length", requests.size, 0, max_batch);
  require_size("src_indices", "columns", columns.size, 1, max_batch);
  p.sources = checker.indices("src_indices", table, requests, columns);
  p.destinations = checker.indices("dst_indices", a.dst_indices, requests);
  require_companion("num_accepted_tokens", a.num_accepted_tokens.has_value(),
                    "conv_pools, logs, or a src_indices of shape [requests, columns]",
                    columns.present || !a.conv_pools.empty() || !a.logs.empty());
  if (a.num_accepted_tokens) {
    p.accepted = checker.indices("num_accepted_tokens", *a.num_accepted_tokens, requests);
  }
  p.columns = static_cast<int>(columns.size);
  check_path(a, requests, checker, p);
  check_logs(a, checker, p);
  p.requests = static_cast<int>(requests.size);
  p.pad_slot_id = a.pad_slot_id;
  p.dependent = a.enable_pdl;
  return {checker.device(), p};
}

}  // namespace plait::copy

namespace plait {
PLAIT_DEFINE_OPERATION(copy_states, copy::Op)
}
