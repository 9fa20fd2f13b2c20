#include "runtime/threads.h"

#include <omp.h>
#include <pthread.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace plait {

int cpu_threads() { return omp_get_max_threads(); }

bool cpu_has_avx2() {
#if defined(__x86_64__)
  // Every processor with both of these has F16C too.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

void parallel_for(i64 count, i64 grain, void (*body)(const void*, i64, i64), const void* context) {
  const i64 ranges = lesser<i64>(cpu_threads(), count / grain);
  if (ranges <= 1) {
    if (count > 0) body(context, 0, count);
    return;
  }
  // A forked child has none of the pool's threads and would wait for them for ever.
  [[maybe_unused]] static const int fork_guard =
      pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  // Always the whole team: libgomp ends and restarts threads whenever a team's size changes.
#pragma omp parallel for schedule(static)
  for (i64 range = 0; range < ranges; ++range) {
    body(context, count * range / ranges, count * (range + 1) / ranges);
  }
}

}  // namespace plait
