// Descriptions of a device, and of how a call would run on one. Neither needs a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plait/tensor.h"

namespace plait {

/// Makes every later call in the process give a sequence the same bits in any batch, at some cost
/// in speed. At first it is on if the environment has PLAIT_BATCH_INVARIANT=1.
void set_batch_invariant(bool on);
bool is_batch_invariant();

/// All that a plan knows besides the call.
struct Target {
  int arch = 0;                  ///< 90 for sm_90, and 0 for the CPU.
  int sm_count = 0;              ///< Multiprocessors.
  int shared_bytes = 0;          ///< The most shared memory a block may have.
  bool batch_invariant = false;  ///< Or else as the process is set.
  /// The most blocks that a cluster may have, or 0 for none. Below sm_90 there are none anyway.
  int cluster_size = 8;

  /// "cpu", or a typical card of an architecture such as "sm_90".
  static Target named(std::string_view name);
  /// A device of this machine.
  static Target of(Device device);

  [[nodiscard]] std::string name() const;
  bool operator==(const Target&) const = default;
};

/// How a call runs. On the CPU, `kernel` names the instruction set and the launch fields are zero.
struct Plan {
  std::string algorithm;
  Target target;
  std::string kernel;  ///< The template and every compile-time parameter.
  std::array<std::int64_t, 3> grid{};
  int threads = 0;
  int shared_bytes = 0;
  std::int64_t workspace_bytes = 0;
  bool dependent_launch = false;
  std::vector<std::string> notes;  ///< What keeps this call off the fastest path, if anything.
};

std::string to_string(const Plan& plan);

}  // namespace plait
