// The CPU back end. A thread takes (unit, sequence) pairs, stages each chunk's operands in fp32,
// and hands them to the matrix products in cpu_chunk_simd.cpp.
#include <algorithm>
#include <cstring>

#include "cpu/numbers.h"
#include "ops/mamba/ssd_prefill/cpu_chunk.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "ops/mamba/ssd_prefill/protocol.h"
#include "runtime/threads.h"

namespace plait::ssd {
namespace {

using Channels = std::array<float, tile>;

class Worker {
 public:
  Worker(const Problem& problem, const Launch& plan)
      : c_(problem.config), p_(problem.params), scan_chunk_(PLAIT_PICK_ISA(plan, scan_chunk)) {}

  void run(int index, int head, int channel) {
    head_ = head;
    channel_ = channel;
    channels_ = lesser(tile, c_.head_dim - channel);
    for_dead_rows(p_, index, [&](i64 token) { write(token, Channels{}); });
    if (index >= p_.packing.sequences) return;
    const Sequence sequence = sequence_of(p_, index);
    if (!sequence.live) return;

    chunk_.dstate = round_up(c_.dstate, 4);
    chunk_.channels = round_up(channels_, 16);
    std::memset(chunk_.state, 0, sizeof chunk_.state[0] * chunk_.dstate);
    if (sequence.initial != nullptr) load_state(sequence.initial);
    walk(
        p_, sequence, 0, sequence.length, CpuChunk::size,
        [&](int first, int length) {
          stage(first, length);
          scan_chunk_(chunk_);
          for (int t = 0; t < length; ++t) finish(first + t, chunk_.y[t]);
        },
        [&](char* slot, const Pool& pool) { store_state(slot, pool); });
  }

 private:
  // The chunk holds the state transposed, so a run of its channels is a column of the stored one.
  char* column(char* slot, const Pool& pool, int n) const {
    const i64* stride = pool.view.stride;
    return slot + head_ * stride[1] + channel_ * stride[2] + n * stride[3];
  }

  void load_state(char* slot) {
    for (int n = 0; n < c_.dstate; ++n) {
      cpu::widen(c_.initial, column(slot, p_.initial, n), p_.initial.view.stride[2], channels_,
                 chunk_.state[n]);
    }
  }

  void store_state(char* slot, const Pool& pool) const {
    for (int n = 0; n < c_.dstate; ++n) {
      cpu::narrow(c_.kept, chunk_.state[n], channels_, column(slot, pool, n), pool.view.stride[2]);
    }
  }

  static float scalar(DType dtype, const char* address) {
    float value = 0;
    cpu::widen(dtype, address, 0, 1, &value);
    return value;
  }

  Channels read(DType dtype, const View<3>& view, i64 token) const {
    Channels values{};
    cpu::widen(dtype, view.at(token, head_, channel_), view.stride[2], channels_, values.data());
    return values;
  }

  void stage(int first, int length) {
    const float A = scalar(c_.A, p_.A.at(head_));
    const float dt_bias = scalar(c_.dt_bias, p_.dt_bias.at(head_));
    const int group = head_ / c_.heads_per_group;
    cpu::widen(c_.D, p_.D.at(head_, channel_), p_.D.stride[1], channels_, D_.data());
    chunk_.tokens = round_up(length, 4);
    double log_decay = 0;
    for (int t = 0; t < chunk_.tokens; ++t) {
      const bool live = t < length;
      const DType input = live ? c_.input : DType::none;
      const float dt = live ? p_.step(scalar(c_.dt, p_.dt.at(first + t, head_)), dt_bias) : 0;
      chunk_.decays[t] = live ? mamba::decay_of(A, dt) : 1;
      log_decay += live ? double{A} * dt : 0;
      const Channels x = read(input, p_.x, first + t);
      for (int i = 0; i < tile; ++i) chunk_.x[t][i] = dt * x[i];
      for (const auto& [view, to] : {std::pair{&p_.B, chunk_.B[t]}, {&p_.C, chunk_.C[t]}}) {
        cpu::widen(input, view->at(first + t, group), view->stride[2], c_.dstate, to);
        std::fill(to + c_.dstate, to + chunk_.dstate, 0.0F);
      }
    }
    chunk_.total_decay = mamba::ExactDecay::of(static_cast<float>(log_decay));
  }

  void finish(i64 token, const float* sums) const {
    const Channels x = read(c_.D == DType::none ? c_.D : c_.input, p_.x, token);
    Channels y = read(c_.z, p_.z, token);
    for (int i = 0; i < channels_; ++i) y[i] = c_.z == DType::none ? 1 : silu(y[i]);
    for (int i = 0; i < channels_; ++i) y[i] = mamba::Readout{D_[i] * x[i], y[i]}(sums[i]);
    write(token, y);
  }

  void write(i64 token, const Channels& values) const {
    cpu::narrow(c_.input, values.data(), channels_, p_.out.at(token, head_, channel_),
                p_.out.stride[2]);
  }

  const Config& c_;
  const Params& p_;
  void (*scan_chunk_)(CpuChunk&);
  int head_ = 0, channel_ = 0, channels_ = 0;
  Channels D_{};
  CpuChunk chunk_{};
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const int head_units = problem.config.head_units();
  const i64 sequences = problem.params.packing.sequences_to_visit();
  // Sequences vary fastest, so that each thread gets its share of a long one's units.
  parallel_for(sequences * problem.heads * head_units, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Worker worker(problem, plan);
    for (i64 item = begin; item < end; ++item) {
      const auto unit = static_cast<int>(item / sequences);
      worker.run(static_cast<int>(item % sequences), unit / head_units, unit % head_units * tile);
    }
  });
}

}  // namespace plait::ssd
