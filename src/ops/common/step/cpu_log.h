// Deferred writes (log.h) on the CPU. Every decay is taken as per channel, and goes into the
// vectors.
#pragma once

#include <array>

#include "ops/common/step/cpu_log_simd.h"
#include "ops/common/step/cpu_rows.h"
#include "runtime/launch.h"

namespace plait::step {

class CpuLog {
 public:
  CpuLog(const Config& c, const Params& p, const Launch& plan);

  /// Keeps a group's B as it came, before the family's rule scales it.
  void keep_vectors(const CpuRows& work);

  /// Takes the staged tokens, and leaves s . C in their `y`. If it `needs_Sk`, a token's value is
  /// rate * (x - s . B), and otherwise its `input`.
  void step(const CpuPlace& at, i64 slot, bool needs_Sk, CpuRows& work);

  /// For a step of no tokens.
  void store_accepted(const CpuPlace& at, i64 slot, int rows);

  void flush(int sequence, i64 slot, int head);

 private:
  void enter(int sequence, i64 slot, int head, int channel, int rows);
  /// Calls `visit(base)` for the run's rows: in the pool, or else each in a copy, which it `keeps`.
  template <class Visit>
  void for_base(bool keeps, Visit visit) const;
  void to_strip_order(CpuVector& vector) const;
  float dot(const CpuVector& a, const CpuVector& b) const;
  void fold();
  void store_cursors(u32 word) const;
  void prepare_rhs(const CpuRows& work);
  void run_through(CpuRows& work);
  void append(const CpuRows& work) const;

  const Config& c_;
  const Params& p_;
  LogLayout layout_;
  bool in_place_;
  decltype(&portable::matvec) matvec_;
  decltype(&portable::fold) fold_;

  i64 slot_ = no_slot;
  int head_ = 0, in_group_ = 0, channel_ = 0, rows_ = 0, rhs_count_ = 1, count_ = 0;
  char* log_ = nullptr;
  u32 word_ = 0;
  Cursor cursor_{};
  std::array<CpuColumn, max_log> values_;   // Of the live entries, of which there are `count_`.
  std::array<CpuVector, max_log> vectors_;  // Theirs, decayed to the log's end.
  CpuVector decay_;                         // Over them all.
  std::array<CpuVector, max_tokens> kept_;
  std::array<CpuVector, 2UL * max_tokens> base_rhs_;  // [token * rhs_count_ + i]
  std::array<CpuColumn, 2UL * max_tokens> sums_;      // Likewise.
  float scores_[2 * max_tokens][max_log + max_tokens];
  std::array<u32, max_tokens> paths_;
};

}  // namespace plait::step
