// A fused layer on the CPU. It is always split (params.h): the step, then the finish.
#pragma once

#include "ops/common/layer/checks.h"
#include "ops/common/step/cpu_worker.h"
#include "ops/conv/cpu_channels.h"

namespace plait::layer {

/// In place of step::CpuDirectInputs.
class CpuInputs {
 public:
  CpuInputs(const Config& c, const Params& p, const Launch& plan)
      : c_(c), p_(p), channels_(c.conv, p.filter, plan) {}

  bool is_live(int sequence) const;
  void read_vectors(const step::CpuPlace& at, step::CpuRows& work);
  /// Also moves the rows' windows on.
  void read_rows(const step::CpuPlace& at, step::CpuRows& work);
  /// Moves on the windows of a group's B and C.
  void finish_vectors(int sequence, int group, const step::Tokens& tokens);

 private:
  void run(const Input& input, int count, int sequence, const step::Tokens& tokens, float* const* y,
           bool keeps);

  const Config& c_;
  const Params& p_;
  conv::CpuChannels channels_;
};

void finish_on_cpu(const Config& c, const Params& p, const Launch& plan);

template <class C, class P, class Rule>
void run_on_cpu(const Problem<C, P>& problem, const Rule& rule, const Launch& plan) {
  Config c{{problem.config}, {problem.config}};
  c.tokens = step::max_tokens;
  const Params p{{problem.params}, {problem.params}};
  step::run_on_cpu(c, p, problem.groups, rule, plan, [&] { return CpuInputs(c, p, plan); });
  finish_on_cpu(c, p, plan);
}

}  // namespace plait::layer
