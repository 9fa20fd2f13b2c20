// The CPU back end. A thread takes a range of (sequence, head, run of rows), stages each one's
// operands in fp32, and hands them to the vector loop in cpu_rows_simd.cpp.
#include <algorithm>
#include <cstring>

#include "cpu/simd.h"
#include "ops/mamba/selective_state_update/cpu_rows.h"
#include "ops/mamba/selective_state_update/operation.h"
#include "ops/mamba/selective_state_update/protocol.h"
#include "runtime/threads.h"

namespace plait::ssu {
namespace {

using RowValues = std::array<float, CpuRows::max_rows>;

// A's own decays fill the staging area, so rows that are not tied go one at a time.
int run_length(const Config& c) { return c.tied ? lesser(c.head_dim, CpuRows::max_rows) : 1; }

class Worker {
 public:
  Worker(const Problem& problem, const Launch& plan)
      : c_(problem.config), p_(problem.params), update_rows_(PLAIT_PICK_ISA(plan, update_rows)) {
    c_.tokens = max_tokens;
    work_.dtype = c_.state;
    work_.tied = c_.tied;
    work_.dstate = c_.dstate;
  }

  void run(int sequence, int head, int channel) {
    if (sequence != sequence_) enter_sequence(sequence);
    head_ = head;
    channel_ = channel;
    work_.rows = lesser(run_length(c_), c_.head_dim - channel);

    const bool live = slot_ != no_slot;
    if (live) update();
    for (i64 t = tokens_.first + (live ? tokens_.count : 0); t < tokens_.end; ++t) zero_output(t);
    if (c_.ragged) p_.packing.for_unowned(sequence, [&](i64 t) { zero_output(t); });
  }

 private:
  void enter_sequence(int sequence) {
    sequence_ = sequence;
    group_ = -1;
    const bool exists = sequence < p_.batch;
    slot_ = exists ? source_slot(c_, p_, sequence, read_source(c_, p_, sequence)) : no_slot;
    tokens_ = exists ? tokens_of(c_, p_, sequence) : Tokens{};
    work_.count = tokens_.count;
    for (int t = 0; slot_ != no_slot && t < greater(tokens_.count, 1); ++t) {
      routes_[t] = route_of(c_, p_, read_token_indices(c_, p_, sequence, t), slot_, t, work_.count);
    }
  }

  void update() {
    work_.source = rows_of(p_.state.at(slot_), p_.state.stride + 1);
    if (tokens_.count == 0) return pass_through();
    if (const int group = head_ / c_.heads_per_group; group != group_) stage_group(group);
    for (int t = 0; t < tokens_.count; ++t) stage_token(t);
    update_rows_(work_);
    for (int t = 0; t < tokens_.count; ++t) write_output(t);
  }

  void pass_through() const {
    const CpuRows::Rows to = rows_of(routes_[0].slot, p_.state.stride + 1);
    if (to.first == nullptr || work_.source.first == nullptr) return;
    for (int row = 0; row < work_.rows; ++row) {
      std::memmove(to.first + row * to.stride, work_.source.first + row * to.stride,
                   c_.row_bytes());
    }
  }

  CpuRows::Rows rows_of(char* state, const i64* strides) const {
    return {state == nullptr ? nullptr : state + head_ * strides[0] + channel_ * strides[1],
            strides[1]};
  }

  template <class Transform>
  void stage_vector(DType dtype, const char* from, i64 stride, float* to, Transform each) const {
    std::array<float, max_dstate> values;
    cpu::widen(dtype, from, stride, c_.dstate, values.data());
    const int padded = round_up(c_.dstate, cpu::Strip::size);
    std::transform(values.begin(), values.begin() + c_.dstate, values.begin(), each);
    std::fill(values.begin() + c_.dstate, values.begin() + padded, 0.0F);
    cpu::to_strip_order(c_.state, values.data(), padded, to);
    cpu::quiet_nans(to, padded);
  }

  void stage_group(int group) {
    group_ = group;
    for (int t = 0; t < tokens_.count; ++t) {
      for (const auto& [view, to] :
           {std::pair{&p_.B, work_.tokens[t].B}, {&p_.C, work_.tokens[t].C}}) {
        stage_vector(c_.input, view->at(sequence_, tokens_.first + t, group), view->stride[3], to,
                     std::identity{});
      }
    }
  }

  // `count` values of a tensor along the channel axis, which follows the axes given.
  template <int Rank, class... Index>
  RowValues read(DType dtype, const View<Rank>& view, int count, Index... index) const {
    RowValues values;
    cpu::widen(dtype, view.at(index..., head_, channel_), view.stride[sizeof...(Index) + 1], count,
               values.data());
    return values;
  }

  void stage_token(int t) {
    CpuRows::Token& token = work_.tokens[t];
    const i64 position = tokens_.first + t;
    const int rows = work_.rows;
    const bool one_gate = p_.dt.stride[3] == 0 && p_.dt_bias.stride[1] == 0 && p_.A.stride[1] == 0;
    const int gates = one_gate ? 1 : rows;

    RowValues dt = read(c_.dt, p_.dt, gates, sequence_, position);
    const RowValues bias = read(c_.dt_bias, p_.dt_bias, gates);
    for (int row = 0; row < gates; ++row) dt[row] = p_.step(dt[row], bias[row]);
    std::fill(dt.begin() + gates, dt.begin() + rows, dt[0]);
    if (c_.tied) {
      const RowValues A = read(c_.A, p_.A, gates);
      for (int row = 0; row < gates; ++row) token.decay[row] = mamba::decay_of(A[row], dt[row]);
      cpu::quiet_nans(token.decay, gates);
      std::fill(token.decay + gates, token.decay + rows, token.decay[0]);
    } else {
      stage_vector(c_.A, p_.A.at(head_, channel_), p_.A.stride[2], token.decay,
                   [&](float A) { return mamba::decay_of(A, dt[0]); });
    }

    const RowValues x = read(c_.input, p_.x, rows, sequence_, position);
    for (int row = 0; row < rows; ++row) token.input[row] = dt[row] * x[row];
    cpu::quiet_nans(token.input, rows);
    token.slot = rows_of(routes_[t].slot, p_.state.stride + 1);
    token.snapshot = rows_of(routes_[t].snapshot, p_.snapshots.stride + 2);
    token.parent = routes_[t].parent;
  }

  void write_output(int t) {
    const i64 position = tokens_.first + t;
    const int rows = work_.rows;
    const RowValues x =
        read(c_.D == DType::none ? c_.D : c_.input, p_.x, rows, sequence_, position);
    const RowValues D = read(c_.D, p_.D, rows);
    RowValues gate = read(c_.z, p_.z, rows, sequence_, position);
    for (int row = 0; row < rows; ++row) gate[row] = c_.z == DType::none ? 1 : silu(gate[row]);
    float* y = work_.tokens[t].sums;
    for (int row = 0; row < rows; ++row)
      y[row] = mamba::Readout{D[row] * x[row], gate[row]}(y[row]);
    write(position, y);
  }

  void zero_output(i64 position) const {
    static constexpr RowValues zeros{};
    write(position, zeros.data());
  }

  void write(i64 position, const float* values) const {
    cpu::narrow(c_.input, values, work_.rows, p_.out.at(sequence_, position, head_, channel_),
                p_.out.stride[3]);
  }

  Config c_;
  const Params& p_;
  void (*update_rows_)(CpuRows&);
  int sequence_ = -1, group_ = -1, head_ = 0, channel_ = 0;
  i64 slot_ = no_slot;
  Tokens tokens_{};
  std::array<Route, max_tokens> routes_{};
  CpuRows work_;
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Config& c = problem.config;
  const int length = run_length(c);
  const i64 head_runs = ceil_div(c.head_dim, length);
  const i64 sequence_runs = head_runs * c.heads_per_group * problem.groups;
  const i64 grain = grain_for_bytes(i64{length} * c.row_bytes());
  parallel_for(problem.params.packing.sequences_to_visit() * sequence_runs, grain,
               [&](i64 begin, i64 end) {
                 Worker worker(problem, plan);
                 for (i64 run = begin; run < end; ++run) {
                   worker.run(static_cast<int>(run / sequence_runs),
                              static_cast<int>(run % sequence_runs / head_runs),
                              static_cast<int>(run % head_runs) * length);
                 }
               });
}

}  // namespace plait::ssu
