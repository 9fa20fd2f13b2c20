// The CPU's threads: OpenMP's, shared with the host framework.
#pragma once

#include "core/base.h"

namespace plait {

int cpu_threads();

/// Whether the CPU has AVX2, FMA and F16C.
bool cpu_has_avx2();

void parallel_for(i64 count, i64 grain, void (*body)(const void*, i64, i64), const void* context);

/// Splits [0, count) into one range per thread, each of at least `grain` items, and calls
/// `body(begin, end)` on each. `body` must not throw.
template <class Body>
void parallel_for(i64 count, i64 grain, const Body& body) {
  const auto call = [](const void* context, i64 begin, i64 end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  parallel_for(count, grain, call, &body);
}

/// Makes this thread round subnormal results to zero until the end of the scope. Products of many
/// decays pass through them, and some processors take a hundred times longer over each.
class FlushDenormals {
 public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals();

 private:
  unsigned saved_ = 0;
};

/// The `grain` for items that each move `bytes`: below about 64 KiB, waking a thread costs more
/// than it saves.
constexpr i64 grain_for_bytes(i64 bytes) { return ceil_div<i64>(65536, greater<i64>(bytes, 1)); }

}  // namespace plait
