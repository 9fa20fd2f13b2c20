// Mamba's part of a decode step on the CPU (ops/common/step/cpu_worker.h).
#pragma once

#include "ops/common/step/cpu_worker.h"
#include "ops/mamba/step_cpu_simd.h"
#include "ops/mamba/step_params.h"
#include "runtime/launch.h"

namespace plait::ssu {

class CpuRule {
  using CpuRows = step::CpuRows;

 public:
  CpuRule(const Config& c, const Params& p, const Launch& plan)
      : c_(c), p_(p), update_rows_(PLAIT_PICK_ISA(plan, update_rows)) {}

  static constexpr bool needs_Sk = false;
  bool tied() const { return c_.tied; }
  /// A's own decays fill the staging area, so rows that are not tied go one at a time.
  int run_length() const { return c_.tied ? lesser(c_.head_dim, CpuRows::max_rows) : 1; }
  static void prepare(CpuRows::Token& /*token*/) {}

  void stage(const step::CpuPlace& at, CpuRows& work) const {
    for (int t = 0; t < work.count; ++t) stage(at, t, work);
  }
  void advance(CpuRows& work) const { update_rows_(work); }
  void read_out(const step::CpuPlace& at, CpuRows& work) const {
    for (int t = 0; t < work.count; ++t) read_out(at, t, work);
  }

 private:
  using RowValues = std::array<float, CpuRows::max_rows>;

  // `count` values of a tensor along the channel axis, which follows the axes given.
  template <int Rank, class... Index>
  static RowValues read(DType dtype, const View<Rank>& view, int count, Index... index) {
    RowValues values;
    cpu::widen(dtype, view.at(index...), view.stride[sizeof...(Index) - 1], count, values.data());
    return values;
  }

  void stage(const step::CpuPlace& at, int t, CpuRows& work) const {
    CpuRows::Token& token = work.tokens[t];
    const int rows = work.rows;
    const bool one_gate = p_.dt.stride[3] == 0 && p_.dt_bias.stride[1] == 0 && p_.A.stride[1] == 0;
    const int gates = one_gate ? 1 : rows;

    RowValues dt = read(c_.dt, p_.dt, gates, at.sequence, at.tokens.first + t, at.head, at.channel);
    const RowValues bias = read(c_.dt_bias, p_.dt_bias, gates, at.head, at.channel);
    for (int row = 0; row < gates; ++row) dt[row] = p_.step_size(dt[row], bias[row]);
    std::fill(dt.begin() + gates, dt.begin() + rows, dt[0]);
    token.rate = dt[0];  // For a log, which has one for each head.
    if (c_.tied) {
      const RowValues A = read(c_.A, p_.A, gates, at.head, at.channel);
      for (int row = 0; row < gates; ++row) token.decay[row] = mamba::decay_of(A[row], dt[row]);
      cpu::quiet_nans(token.decay, gates);
      std::fill(token.decay + gates, token.decay + rows, token.decay[0]);
    } else {
      cpu::widen(c_.A, p_.A.at(at.head, at.channel), p_.A.stride[2], c_.dstate, token.decay);
      for (int n = 0; n < c_.dstate; ++n) token.decay[n] = mamba::decay_of(token.decay[n], dt[0]);
      step::arrange_vector(work, token.decay);
    }
    for (int row = 0; row < rows; ++row) token.input[row] = dt[row] * token.x[row];
    cpu::quiet_nans(token.input, rows);
  }

  void read_out(const step::CpuPlace& at, int t, CpuRows& work) const {
    CpuRows::Token& token = work.tokens[t];
    const RowValues D = read(c_.D, p_.D, work.rows, at.head, at.channel);
    RowValues gate =
        read(c_.z, p_.z, work.rows, at.sequence, at.tokens.first + t, at.head, at.channel);
    for (int row = 0; row < work.rows; ++row) gate[row] = c_.z == DType::none ? 1 : silu(gate[row]);
    const bool skips = c_.D != DType::none;
    for (int row = 0; row < work.rows; ++row) {
      token.y[row] = mamba::Readout{skips ? D[row] * token.x[row] : 0, gate[row]}(token.y[row]);
    }
  }

  const Config& c_;
  const Params& p_;
  void (*update_rows_)(CpuRows&);
};

}  // namespace plait::ssu
