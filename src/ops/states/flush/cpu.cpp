#include "ops/common/step/cpu_log.h"
#include "ops/states/flush/operation.h"
#include "runtime/threads.h"

namespace plait::flush_log {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Config& c = problem.config;
  const Params& p = problem.params;
  const i64 heads = i64{problem.groups} * c.heads_per_group;
  parallel_for(p.batch * heads, grain_for_bytes(i64{c.head_dim} * c.row_bytes()),
               [&](i64 begin, i64 end) {
                 step::CpuLog log(c, p, plan);
                 for (i64 item = begin; item < end; ++item) {
                   const auto request = static_cast<int>(item / heads);
                   const i64 slot = source_slot(c, p, request, read_source(c, p, request));
                   if (slot != no_slot) log.flush(request, slot, static_cast<int>(item % heads));
                 }
               });
}

}  // namespace plait::flush_log
