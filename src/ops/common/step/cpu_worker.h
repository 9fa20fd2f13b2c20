// The CPU back end of a recurrent step. A thread takes a range of (sequence, head, run of rows),
// stages each one's operands in fp32, and hands them to the family's vector loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cpu/simd.h"
#include "ops/common/step/cpu_log.h"
#include "ops/common/step/cpu_storage.h"
#include "ops/common/step/protocol.h"
#include "runtime/threads.h"

namespace plait::step {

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
  static bool is_live(int /*sequence*/) { return true; }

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

/// States that do not round plainly go through fp32 copies of this many rows.
inline constexpr int cpu_copied_rows = 16;

template <class Rule>
int run_length_of(const Config& c, const Rule& rule) {
  return c.rounds_plainly() || c.log > 0 ? rule.run_length()
                                         : lesser(rule.run_length(), cpu_copied_rows);
}

/// A family's `Rule` has `needs_Sk`, `tied()`, `run_length()`, `prepare(token)` for B and C in
/// their own order, `stage(place, work)` for the gates, `advance(work)`, which leaves s . C in y,
/// and `read_out(place, work)`, which makes that the output.
template <class Rule, class Inputs>
class CpuWorker {
 public:
  template <class MakeInputs>
  CpuWorker(const Config& c, const Params& p, const Rule& rule, const Launch& plan,
            MakeInputs make_inputs)
      : c_(c), p_(p), rule_(rule), inputs_(make_inputs()), log_(c, p, plan) {
    const bool direct = c.rounds_plainly() && c.log == 0;
    work_.dtype = direct ? c_.state : DType::float32;
    work_.tied = rule.tied();
    work_.transposed = direct && c_.transposed;
    work_.dstate = c_.dstate;
  }

  void run(int sequence, int head, int channel) {
    if (sequence != at_.sequence) enter_sequence(sequence);
    at_.head = head;
    at_.channel = channel;
    work_.rows = lesser(run_length_of(c_, rule_), c_.head_dim - channel);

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
    slot_ = exists && inputs_.is_live(sequence)
                ? source_slot(c_, p_, sequence, read_source(c_, p_, sequence))
                : no_slot;
    work_.count = at_.tokens.count;
    for (int t = 0; slot_ != no_slot && t < greater(work_.count, 1); ++t) {
      routes_[t] = route_of(c_, p_, read_token_indices(c_, p_, sequence, t), slot_, t, work_.count);
    }
  }

  void update() {
    static constinit CpuVector zero_row{};
    work_.source = starts_from_zero(c_, slot_)
                       ? CpuRows::Lines{reinterpret_cast<char*>(&zero_row), 0}
                       : lines_of(p_.state.at(slot_), p_.state.stride + 1);
    const int group = at_.head / c_.heads_per_group;
    const bool staged = std::exchange(at_.group, group) == group;
    inputs_.read_rows(at_, work_);
    if (work_.count == 0 && c_.log > 0 && c_.accepted) log_.store_accepted(at_, slot_, work_.rows);
    if (work_.count == 0) return pass_through();
    if (!staged) inputs_.read_vectors(at_, work_);
    if (!staged && c_.log > 0) log_.keep_vectors(work_);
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
    rule_.stage(at_, work_);
    if (c_.log > 0) {
      log_.step(at_, slot_, Rule::needs_Sk, work_);
    } else if (c_.rounds_plainly()) {
      rule_.advance(work_);
    } else {
      advance_copies();
    }
    rule_.read_out(at_, work_);
    for (int t = 0; t < work_.count; ++t) write(at_.tokens.first + t, work_.tokens[t].y);
  }

  void advance_copies() {
    CpuVector copies[1 + max_tokens][cpu_copied_rows];
    const auto lines = [&](int i) {
      return CpuRows::Lines{reinterpret_cast<char*>(copies[i]), sizeof(CpuVector)};
    };
    const CpuState source = CpuState::in_pool(c_, p_, slot_);
    for (int row = 0; row < work_.rows; ++row) {
      if (starts_from_zero(c_, slot_)) {
        copies[0][row] = {};
      } else {
        source.read(at_.head, at_.channel + row, copies[0][row].value);
      }
    }
    work_.source = lines(0);
    for (int t = 0; t < work_.count; ++t) {
      work_.tokens[t].slot = lines(1 + t);
      work_.tokens[t].snapshot = {};
    }
    rule_.advance(work_);

    const auto keep = [&](int t, char* first, const i64* strides, char* scales,
                          const i64* scale_strides) {
      for (int row = 0; first != nullptr && row < work_.rows; ++row) {
        CpuVector spent = copies[1 + t][row];
        CpuState(c_, p_, first, strides, scales, scale_strides)
            .write(at_.head, at_.channel + row, spent.value);
      }
    };
    for (int t = 0; t < work_.count; ++t) {
      const Route& route = routes_[t];
      keep(t, route.slot, p_.state.stride + 1, route.slot_scales, p_.scales.stride + 1);
      keep(t, route.snapshot, p_.snapshots.stride + 2, route.snapshot_scales,
           p_.snapshot_scales.stride + 2);
    }
  }

  void pass_through() const {
    const CpuRows::Lines to = lines_of(routes_[0].slot, p_.state.stride + 1);
    if (to.first == nullptr || work_.source.first == nullptr) return;
    const int bytes = c_.transposed ? work_.rows * size_of(c_.state) : c_.row_bytes();
    for (int line = 0; line < (c_.transposed ? c_.dstate : work_.rows); ++line) {
      std::memmove(to.first + line * to.stride, work_.source.first + line * to.stride, bytes);
    }
    for (int row = 0; c_.scaled && row < work_.rows; ++row) {
      const char* from = p_.scales.at(slot_, at_.head, at_.channel + row);
      std::memmove(routes_[0].slot_scales + (from - p_.scales.at(slot_)), from, sizeof(float));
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
  CpuLog log_;
};

/// `make_inputs()` gives each thread a class like CpuDirectInputs.
template <class Rule, class MakeInputs>
void run_on_cpu(Config c, const Params& p, int groups, const Rule& rule, const Launch& plan,
                MakeInputs make_inputs) {
  c.tokens = max_tokens;
  const int length = run_length_of(c, rule);
  const i64 head_runs = ceil_div(c.head_dim, length);
  const i64 sequence_runs = head_runs * c.heads_per_group * groups;
  const i64 grain = grain_for_bytes(i64{length} * c.row_bytes());
  parallel_for(p.packing.sequences_to_visit() * sequence_runs, grain, [&](i64 begin, i64 end) {
    CpuWorker<Rule, decltype(make_inputs())> worker(c, p, rule, plan, make_inputs);
    for (i64 run = begin; run < end; ++run) {
      worker.run(static_cast<int>(run / sequence_runs),
                 static_cast<int>(run % sequence_runs / head_runs),
                 static_cast<int>(run % head_runs) * length);
    }
  });
}

template <class Problem, class Rule>
void run_on_cpu(const Problem& problem, const Rule& rule, const Launch& plan) {
  run_on_cpu(problem.config, problem.params, problem.groups, rule, plan,
             [&] { return CpuDirectInputs(problem.config, problem.params); });
}

}  // namespace plait::step
