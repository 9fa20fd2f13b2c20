// Normalises groups on one CPU thread, staging each in fp32.
#pragma once

#include <algorithm>

#include "cpu/numbers.h"
#include "ops/norm/cpu_group.h"
#include "runtime/launch.h"

namespace plait::norm {

class CpuNorm {
 public:
  CpuNorm(const Config& c, float eps, const Launch& plan)
      : c_(c), eps_(eps), normalise_(PLAIT_PICK_ISA(plan, normalise)) {
    std::fill_n(staged_.z, round_up(c.size, 8), 0.0F);
    std::fill_n(staged_.weight, round_up(c.size, 8), 1.0F);
  }

  void operator()(const char* x, const char* z, const char* weight, char* out) {
    const int size = size_of(c_.input);
    cpu::widen(c_.input, x, size, c_.size, staged_.x);
    std::fill(staged_.x + c_.size, staged_.x + round_up(c_.size, 8), 0.0F);
    if (c_.gated) cpu::widen(c_.input, z, size, c_.size, staged_.z);
    if (c_.weight != DType::none && weight != weight_) {
      cpu::widen(c_.weight, weight, size_of(c_.weight), c_.size, staged_.weight);
      weight_ = weight;
    }
    normalise_(staged_, c_, eps_);
    cpu::narrow(c_.input, staged_.x, c_.size, out, size);
  }

 private:
  CpuGroup staged_;
  const Config& c_;
  float eps_;
  void (*normalise_)(CpuGroup&, const Config&, float);
  const char* weight_ = nullptr;
};

}  // namespace plait::norm
