// The CPU back end. Each slot is cut into one share per thread, so that a lone request uses all.
#include <cstring>
#include <span>

#include "ops/states/copy_states/operation.h"
#include "runtime/threads.h"

namespace plait::copy {
namespace {

void copy_units(const Params& p, const Copy& copy, const Move& move, i64 begin, i64 end) {
  for (i64 unit = begin; move.steps > 0 && unit < end;) {
    const i64 run = lesser(copy.to.run_at(unit), end - unit);
    char* to = copy.to.at(move.to, unit);
    const char* from = copy.from.at(move.from, unit);
    for (i64 step = 0; step < move.steps; ++step) {
      std::memmove(to + step * copy.step_stride, from + source_offset(p, copy, move, step),
                   run * copy.to.unit);
    }
    for (i64 i = 0; copy.log_length > 0 && i < run * copy.to.unit; i += sizeof(u32)) {
      u32 word = 0;
      std::memcpy(&word, to + i, sizeof word);
      word = copied_cursor(copy, move, word);
      std::memcpy(to + i, &word, sizeof word);
    }
    unit += run;
  }
}

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& /*plan*/) {
  const Params& p = problem.params;
  for (const Copy& copy : std::span(p.copies, p.count)) {
    parallel_for(copy.to.units, grain_for_bytes(copy.to.unit * copy.steps),
                 [&](i64 begin, i64 end) {
                   for (int request = 0; request < p.requests; ++request) {
                     copy_units(p, copy, move_of(p, copy, request), begin, end);
                   }
                 });
  }
}

}  // namespace plait::copy
