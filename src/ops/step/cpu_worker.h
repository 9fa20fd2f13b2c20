// The CPU back end of a recurrent step. A thread takes a range of (sequence, head, run of rows),
// stages each one's operands in fp32, and hands them to the family's vector loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cpu/simd.h"
#include "ops/step/cpu_rows.h"
#include "ops/step/protocol.h"
#include "runtime/threads.h"

namespace plait::step {

/// The rows in hand.
struct CpuPlace {
  int sequence, group, head, channel;
  Tokens tokens;
};

/// Puts a vector along dstate into the form that `CpuRows` has.
inline void arrange_vector(const CpuRows& work, float* vector) {
  std::array<float, max_dstate> values;
  const int padded = round_up(work.dstate, cpu::Strip::size);
  std::fill(std::copy_n(vector, work.dstate, values.begin()), values.begin() + padded, 0.0F);
  cpu::to_strip_order(work.transposed ? DType::float32 : work.dtype, values.data(), padded, vector);
  cpu::quiet_nans(vector, padded);
}

/// Reads x, B and C as the caller gave them. A fused layer has another such class.
class CpuDirectInputs {
 public:
  CpuDirectInputs(const Config& c, const Params& p) : input_(c.input), p_(p) {}

  /// Whether a sequence whose state has a slot is live.
  static bool admit(int /*sequence*/) { return true; }

  void read_vectors(const CpuPlace& at, CpuRows& work) const {
    for (int t = 0; t < work.count; ++t) {
      const i64 token = at.tokens.first + t;
      cpu::widen(input_, p_.B.at(at.sequence, token, at.group), p_.B.stride[3], work.dstate,
                 work.tokens[t].B);
      cpu::widen(input_, p_.C.at(at.sequence, token, at.group), p_.C.stride[3], work.dstate,
                 work.tokens[t].C);
    }
  }

  void read_rows(const CpuPlace& at, CpuRows& work) const {
    for (int t = 0; t < work.count; ++t) {
      cpu::widen(input_, p_.x.at(at.sequence, at.tokens.first + t, at.head, at.channel),
                 p_.x.stride[3], work.rows, work.tokens[t].x);
    }
  }

 private:
  DType input_;
  const Params& p_;
};

/// A family's `Rule` has `tied()`, `run_length()`, `prepare(token)` for B and C in their own order,
/// and `update(place, work)`, which leaves the outputs in y.
template <class Rule, class Inputs>
class CpuWorker {
 public:
  template <class MakeInputs>
  CpuWorker(const Config& c, const Params& p, const Rule& rule, MakeInputs make_inputs)
      : c_(c), p_(p), rule_(rule), inputs_(make_inputs()) {
    work_.dtype = c_.state;
    work_.tied = rule.tied();
    work_.transposed = c_.transposed;
    work_.dstate = c_.dstate;
  }

  void run(int sequence, int head, int channel) {
    if (sequence != at_.sequence) enter_sequence(sequence);
    at_.head = head;
    at_.channel = channel;
    work_.rows = lesser(rule_.run_length(), c_.head_dim - channel);

    const bool live = slot_ != no_slot;
    if (live) update();
    static constexpr std::array<float, CpuRows::max_rows> zeros{};
    const auto zero = [&](i64 t) { write(t, zeros.data()); };
    for (i64 t = at_.tokens.first + (live ? work_.count : 0); t < at_.tokens.end; ++t) zero(t);
    if (c_.ragged) p_.packing.for_unowned(sequence, zero);
  }

 private:
  void enter_sequence(int sequence) {
    const bool exists = sequence < p_.batch;
    at_ = {sequence, -1, 0, 0, exists ? tokens_of(c_, p_, sequence) : Tokens{}};
    slot_ = exists && inputs_.admit(sequence)
                ? source_slot(c_, p_, sequence, read_source(c_, p_, sequence))
                : no_slot;
    work_.count = at_.tokens.count;
    for (int t = 0; slot_ != no_slot && t < greater(work_.count, 1); ++t) {
      routes_[t] = route_of(c_, p_, read_token_indices(c_, p_, sequence, t), slot_, t, work_.count);
    }
  }

  void update() {
    work_.source = lines_of(p_.state.at(slot_), p_.state.stride + 1);
    const int group = at_.head / c_.heads_per_group;
    const bool staged = std::exchange(at_.group, group) == group;
    inputs_.read_rows(at_, work_);
    if (work_.count == 0) return pass_through();
    if (!staged) inputs_.read_vectors(at_, work_);
    for (int t = 0; t < work_.count; ++t) {
      CpuRows::Token& token = work_.tokens[t];
      if (!staged) {
        rule_.prepare(token);
        arrange_vector(work_, token.B);
        arrange_vector(work_, token.C);
      }
      token.slot = lines_of(routes_[t].slot, p_.state.stride + 1);
      token.snapshot = lines_of(routes_[t].snapshot, p_.snapshots.stride + 2);
      token.parent = routes_[t].parent;
    }
    rule_.update(at_, work_);
    for (int t = 0; t < work_.count; ++t) write(at_.tokens.first + t, work_.tokens[t].y);
  }

  void pass_through() const {
    const CpuRows::Lines to = lines_of(routes_[0].slot, p_.state.stride + 1);
    if (to.first == nullptr || work_.source.first == nullptr) return;
    const int bytes = c_.transposed ? work_.rows * size_of(c_.state) : c_.row_bytes();
    for (int line = 0; line < (c_.transposed ? c_.dstate : work_.rows); ++line) {
      std::memmove(to.first + line * to.stride, work_.source.first + line * to.stride, bytes);
    }
  }

  CpuRows::Lines lines_of(char* state, const i64* strides) const {
    return {state == nullptr ? nullptr : state + at_.head * strides[0] + at_.channel * strides[1],
            strides[c_.transposed ? 2 : 1]};
  }

  void write(i64 token, const float* values) const {
    cpu::narrow(c_.input, values, work_.rows, p_.out.at(at_.sequence, token, at_.head, at_.channel),
                p_.out.stride[3]);
  }

  const Config& c_;
  const Params& p_;
  const Rule& rule_;
  Inputs inputs_;
  CpuPlace at_{-1, -1, 0, 0, {}};
  i64 slot_ = no_slot;
  std::array<Route, max_tokens> routes_{};
  CpuRows work_;
};

/// `make_inputs()` gives each thread a class like CpuDirectInputs.
template <class Rule, class MakeInputs>
void run_on_cpu(Config c, const Params& p, int groups, const Rule& rule, MakeInputs make_inputs) {
  c.tokens = max_tokens;
  const int length = rule.run_length();
  const i64 head_runs = ceil_div(c.head_dim, length);
  const i64 sequence_runs = head_runs * c.heads_per_group * groups;
  const i64 grain = grain_for_bytes(i64{length} * c.row_bytes());
  parallel_for(p.packing.sequences_to_visit() * sequence_runs, grain, [&](i64 begin, i64 end) {
    CpuWorker<Rule, decltype(make_inputs())> worker(c, p, rule, make_inputs);
    for (i64 run = begin; run < end; ++run) {
      worker.run(static_cast<int>(run / sequence_runs),
                 static_cast<int>(run % sequence_runs / head_runs),
                 static_cast<int>(run % head_runs) * length);
    }
  });
}

template <class Problem, class Rule>
void run_on_cpu(const Problem& problem, const Rule& rule) {
  run_on_cpu(problem.config, problem.params, problem.groups, rule,
             [&] { return CpuDirectInputs(problem.config, problem.params); });
}

}  // namespace plait::step
