// The size of a log, for deferred writes. docs/deferred_writes.md gives the rules.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace plait {

/// The sizes of a state and of its step's inputs. For the delta rule, head_dim is V, dstate is K,
/// and groups are key heads.
struct LogSizes {
  std::string_view recurrence;  ///< "mamba2", "delta_rule" or "kda"
  std::int64_t heads, head_dim, dstate, groups;
  std::int64_t element_bytes = 2;  ///< of the inputs
  std::int64_t length = 8;         ///< the most tokens that it holds
};

/// The shape of one slot's log, whose dtype is the inputs'. A log of zeros is empty.
std::array<std::int64_t, 3> log_shape(const LogSizes& sizes);

}  // namespace plait
