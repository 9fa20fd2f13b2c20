// The CPU back end. A thread takes a range of groups, and stages each in fp32.
#include <algorithm>

#include "cpu/numbers.h"
#include "ops/norm/gated_rms_norm/cpu_group.h"
#include "ops/norm/gated_rms_norm/operation.h"
#include "runtime/threads.h"

namespace plait::norm {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Config& c = problem.config;
  const Params& p = problem.params;
  const int size = size_of(c.input);
  parallel_for(p.groups, grain_for_bytes(i64{c.size} * size), [&](i64 begin, i64 end) {
    CpuGroup staged;
    const int padded = round_up(c.size, 8);
    std::fill_n(staged.z, padded, 0.0F);
    std::fill_n(staged.weight, padded, 1.0F);
    int weighted_channel = -1;
    for (i64 index = begin; index < end; ++index) {
      const auto [outer, inner, channel] = group_at(c, p, static_cast<int>(index));
      cpu::widen(c.input, p.x.at(outer, inner, channel), size, c.size, staged.x);
      std::fill(staged.x + c.size, staged.x + padded, 0.0F);
      if (c.gated) cpu::widen(c.input, p.z.at(outer, inner, channel), size, c.size, staged.z);
      if (c.weight != DType::none && channel != weighted_channel) {
        cpu::widen(c.weight, p.weight.at(channel), size_of(c.weight), c.size, staged.weight);
        weighted_channel = channel;
      }
      PLAIT_PICK_ISA(plan, normalise)(staged, c.rule(), c.size, p.eps);
      cpu::narrow(c.input, staged.x, c.size, p.out.at(outer, inner, channel), size);
    }
  });
}

}  // namespace plait::norm
