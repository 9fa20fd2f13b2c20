// What a planner returns, and launching it.
#pragma once

#include <array>
#include <span>

#include "plait/plan.h"
#include "runtime/kernel.h"
#include "runtime/tuning.h"

namespace plait {

/// A plan in the form a warm call uses: no text and no allocation. On the CPU, only `algorithm` and
/// `avx2` are set.
struct Launch {
  const char* algorithm = "";
  Kernel kernel{};
  std::array<i64, 3> grid{};
  int threads = 0;
  int shared_bytes = 0;
  bool dependent = false;
  int cluster = 0;  ///< Blocks to a cluster, along the grid's first axis; 0 for none.
  bool avx2 = false;
  i64 workspace_bytes = 0;

  bool is_empty() const { return grid[0] == 0 || grid[1] == 0; }
  std::vector<Kernel> kernels() const { return {kernel}; }
};

Launch cpu_launch(const char* algorithm, const Tuning& tune);

/// A grid of `across` blocks for each of `items`, which may exceed the limit of one axis. The
/// kernel finds its item with `grid_item()` and must skip those past the last.
constexpr std::array<i64, 3> grid_of(i64 across, i64 items) {
  const i64 layers = greater<i64>(1, ceil_div<i64>(items, 65535));
  return {across, ceil_div(items, layers), layers};
}

/// Enqueues the kernel with one by-value parameter. An empty grid enqueues nothing.
void launch(const Launch& plan, const void* params, Device device, Stream stream);

/// Loads the kernels for `device`, or throws. No launch of them can then fail for lack of one.
void load_kernels(std::span<const Kernel> kernels, Device device);

/// The most blocks that a plan may put in a cluster, or 0 if it may use no cluster.
int most_cluster_blocks(const Target& target);

/// Shared memory to ask for, so that `blocks` spread evenly over the multiprocessors. Those of a
/// dependent launch otherwise pile up on the first few that have room.
constexpr int spreading_bytes(i64 blocks, const Target& target) {
  const i64 each = ceil_div<i64>(greater<i64>(blocks, 1), target.sm_count);
  return static_cast<int>(greater<i64>(target.shared_bytes / each - 2048, 0));
}

/// Adds a note if the caller asked for a dependent launch and `target` has none.
void note_dependent_launch(bool wanted, const Target& target, std::vector<std::string>& notes);

/// Throws for an algorithm that was forced and cannot serve the call. `serving` lists those that
/// can, apart from "auto".
[[noreturn]] void refuse_algorithm(const char* name, const Target& target, std::string_view reason,
                                   std::vector<const char*> serving);

Plan describe(const Launch& plan, const Target& target);

/// Throws unless `target` is the CPU or a GPU that plait supports.
void require_supported(const Target& target);

}  // namespace plait

// The copy of a function from a *_simd.cpp file that a CPU plan chose.
#if defined(__x86_64__)
#define PLAIT_PICK_ISA(plan, function) ((plan).avx2 ? avx2::function : portable::function)
#else
#define PLAIT_PICK_ISA(plan, function) portable::function
#endif
