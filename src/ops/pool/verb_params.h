// What host and device share of every verb. Its own Params extend these.
#pragma once

#include "ops/pool/slot.h"

namespace plait::pool {

struct Requests {
  /// It keeps a kernel's parameters within the 4 KiB that every driver takes.
  static constexpr int room = 96;

  Indices slots;
  int requests, layers;
  Memory memory[room];  ///< Of each layer; then, if another pool is written, of each of its own.
};

#if defined(__CUDACC_RTC__)
/// Calls `run(request, layer, block)` with this block's place.
template <class Run>
PLAIT_INLINE void run_verb(const Requests& p, Run run) {
  wait_for_previous_kernel();
  const auto across = static_cast<int>(grid_across());
  if (grid_item() < p.requests) run(grid_item(), across % p.layers, across / p.layers);
}
#endif

}  // namespace plait::pool
