// The delta rule's part of a decode step on the CPU (ops/common/step/cpu_worker.h).
#pragma once

#include "ops/common/step/cpu_worker.h"
#include "ops/delta/cpu_gates.h"
#include "ops/delta/step_cpu_simd.h"
#include "ops/delta/step_params.h"
#include "runtime/launch.h"

namespace plait::delta_step {

class CpuRule {
  using CpuRows = step::CpuRows;

 public:
  CpuRule(const Config& c, const Params& p, const Launch& plan)
      : gates_{c.gates, p.gates, c.dstate, c.heads_per_group},
        run_length_(lesser(c.head_dim, CpuRows::max_rows)),
        update_rows_(PLAIT_PICK_ISA(plan, update_rows)) {}

  static constexpr bool needs_Sk = true;
  static bool tied() { return false; }
  int run_length() const { return run_length_; }
  void prepare(CpuRows::Token& token) const {
    token.key_scale = gates_.normalise(token.B, token.C);
  }

  void stage(const step::CpuPlace& at, CpuRows& work) const {
    for (int t = 0; t < work.count; ++t) {
      CpuRows::Token& token = work.tokens[t];
      token.rate = gates_.read(at.sequence, at.tokens.first + t, at.head, token.decay);
      if (!gates_.form.per_channel) std::fill_n(token.decay + 1, work.dstate - 1, token.decay[0]);
      step::arrange_vector(work, token.decay);
      const int padded = round_up(work.rows, cpu::Strip::size);
      std::fill(token.x + work.rows, token.x + padded, 0.0F);
      cpu::to_strip_order(work.transposed ? work.dtype : DType::float32, token.x, padded,
                          token.input);
      cpu::quiet_nans(token.input, padded);
      cpu::quiet_nans(&token.rate, 1);
    }
  }
  void advance(CpuRows& work) const { update_rows_(work); }
  static void read_out(const step::CpuPlace& /*at*/, CpuRows& /*work*/) {}

 private:
  delta::CpuGates gates_;
  int run_length_;
  void (*update_rows_)(CpuRows&);
};

}  // namespace plait::delta_step
