// Deferred writes (log.h) on the CPU. Every decay is taken as per channel, and goes into the
// vectors.
#pragma once

#include <array>

#include "ops/step/cpu_log_simd.h"
#include "ops/step/cpu_rows.h"
#include "runtime/launch.h"

namespace plait::step {

class CpuLog {
 public:
  CpuLog(const Config& c, const Params& p, const Launch& plan);

  /// Keeps a group's B as it came, before the family's rule scales it.
  void keep_vectors(const CpuRows& work);

  /// Takes the staged tokens, and leaves s . C in their `y`. If it `recalls`, a token's value is
  /// rate * (x - s . B), and otherwise its `input`.
  void step(const CpuPlace& at, i64 slot, bool recalls, CpuRows& work);

  void flush(int sequence, i64 slot, int head);

 private:
  void enter(int sequence, i64 slot, int head, int channel);
  void read_values(int channel, float* values) const;
  /// Of the base `row`, which it uses up.
  void fold(int channel, const float* values, CpuVector& row) const;
  void prepare_probes(const CpuRows& work);
  void run_row(int row, const float* values, const CpuVector& base, CpuRows& work) const;
  void append(const CpuPlace& at, const CpuRows& work) const;

  const Config& c_;
  const Params& p_;
  LogLayout layout_;
  decltype(&portable::dots) dots_;
  decltype(&portable::add_weighted) add_weighted_;

  i64 slot_ = no_slot;
  int head_ = 0, in_group_ = 0, probes_ = 1, count_ = 0;
  char* log_ = nullptr;
  Cursor cursor_{};
  std::array<int, max_log> entries_;        // The live ones, of which there are `count_`.
  std::array<CpuVector, max_log> vectors_;  // Theirs, decayed to the log's end.
  CpuVector decay_;                         // Over them all.
  std::array<CpuVector, max_tokens> kept_;
  std::array<CpuVector, 2UL * max_tokens> base_probes_;  // [token * probes + probe]
  float scores_[2 * max_tokens][max_log + max_tokens];
  std::array<u32, max_tokens> paths_;
};

}  // namespace plait::step
