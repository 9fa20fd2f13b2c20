// The CPU back end. A thread takes a range of groups.
#include "ops/norm/cpu_norm.h"
#include "ops/norm/gated_rms_norm/operation.h"
#include "runtime/threads.h"

namespace plait::norm {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Config& c = problem.config;
  const Params& p = problem.params;
  parallel_for(p.groups, grain_for_bytes(i64{c.size} * size_of(c.input)), [&](i64 begin, i64 end) {
    CpuNorm normalise(c, p.eps, plan);
    for (i64 index = begin; index < end; ++index) {
      const auto [outer, inner, channel] = group_at(c, p, static_cast<int>(index));
      normalise(p.x.at(outer, inner, channel), p.z.at(outer, inner, channel), p.weight.at(channel),
                p.out.at(outer, inner, channel));
    }
  });
}

}  // namespace plait::norm
