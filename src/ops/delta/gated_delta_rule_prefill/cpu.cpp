// The CPU back end. A thread takes some rows of one head through a sequence. It stages each
// chunk's operands in fp32, and hands them to the vector loop in cpu_chunk_simd.cpp.
#include <algorithm>
#include <cstring>

#include "ops/common/prefill/protocol.h"
#include "ops/delta/cpu_gates.h"
#include "ops/delta/gated_delta_rule_prefill/cpu_chunk.h"
#include "ops/delta/gated_delta_rule_prefill/operation.h"
#include "runtime/threads.h"

namespace plait::delta_prefill {
namespace {

constexpr int max_strips = 8;

class Worker {
 public:
  Worker(const Problem& problem, const Launch& plan)
      : c_(problem.config),
        p_(problem.params),
        gates_{c_.gates, p_.gates, c_.dstate, c_.heads_per_group},
        scan_chunk_(PLAIT_PICK_ISA(plan, scan_chunk)) {
    chunk_.key_dim = c_.dstate;
  }

  void run(int index, int head, int channel, int rows) {
    head_ = head;
    channel_ = channel;
    rows_ = rows;
    static constexpr std::array<float, step::max_dstate> zeros{};
    for_dead_rows(p_, index, [&](i64 token) { write(token, zeros.data()); });
    if (index >= p_.packing.sequences) return;
    const prefill::Sequence sequence = sequence_of(p_, index);
    if (!sequence.live) return;

    for (CpuStrip& strip : state_) std::memset(strip.value, 0, sizeof strip.value[0] * c_.dstate);
    if (sequence.initial != nullptr) {
      for_runs(sequence.initial, p_.initial, [&](const char* from, int count, float* to) {
        cpu::widen(c_.initial, from, p_.initial.view.stride[2], count, to);
      });
    }
    walk(
        p_, sequence, 0, sequence.length, CpuChunk::size,
        [&](int first, int length) { run_chunk(first, length); },
        [&](char* slot, const prefill::Pool& pool) {
          for_runs(slot, pool, [&](char* to, int count, const float* from) {
            cpu::narrow(c_.kept, from, count, to, pool.view.stride[2]);
          });
        });
  }

 private:
  // Calls `visit(stored, count, strip's values)` for each run of up to 16 rows in each column.
  template <class Visit>
  void for_runs(char* slot, const prefill::Pool& pool, Visit visit) {
    const i64* stride = pool.view.stride;
    for (int i = 0; i < rows_; i += 16) {
      char* first = slot + head_ * stride[1] + (channel_ + i) * stride[2];
      for (int n = 0; n < c_.dstate; ++n)
        visit(first + n * stride[3], lesser(16, rows_ - i), state_[i / 16].value[n]);
    }
  }

  void run_chunk(int first, int length) {
    const int group = head_ / c_.heads_per_group;
    chunk_.tokens = length;
    for (int t = 0; t < length; ++t) {
      cpu::widen(c_.input, p_.B.at(first + t, group), p_.B.stride[2], c_.dstate, chunk_.k[t]);
      cpu::widen(c_.input, p_.C.at(first + t, group), p_.C.stride[2], c_.dstate, chunk_.q[t]);
      cpu::widen(c_.input, p_.x.at(first + t, head_, channel_), p_.x.stride[2], rows_, chunk_.v[t]);
      gates_.normalise(chunk_.k[t], chunk_.q[t]);
      float* alpha_minus_1 = chunk_.alpha_minus_1[t];
      chunk_.beta[t] = gates_.read(0, first + t, head_, alpha_minus_1, true);
      if (!c_.gates.per_channel) std::fill_n(alpha_minus_1 + 1, c_.dstate - 1, alpha_minus_1[0]);
      for (int n = 0; n < c_.dstate; ++n)
        chunk_.decayed_k[t][n] = chunk_.k[t][n] * (1 + alpha_minus_1[n]);
    }
    for (int i = 0; i < rows_; i += 16) scan_chunk_(chunk_, i, state_[i / 16]);
    for (int t = 0; t < length; ++t) write(first + t, chunk_.v[t]);
  }

  void write(i64 token, const float* values) const {
    cpu::narrow(c_.input, values, rows_, p_.out.at(token, head_, channel_), p_.out.stride[2]);
  }

  CpuStrip state_[max_strips] = {};
  CpuChunk chunk_{};
  const Config& c_;
  const Params& p_;
  delta::CpuGates gates_;
  void (*scan_chunk_)(CpuChunk&, int, CpuStrip&);
  int head_ = 0, channel_ = 0, rows_ = 0;
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const int head_dim = problem.config.head_dim;
  const int rows = 16 * clamped(problem.heads * head_dim / 16 / cpu_threads(), 1, max_strips);
  const int parts = ceil_div(head_dim, rows);
  const i64 sequences = problem.params.packing.sequences_to_visit();
  // Sequences vary fastest, so that each thread gets its share of a long one's heads.
  parallel_for(sequences * problem.heads * parts, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Worker worker(problem, plan);
    for (i64 item = begin; item < end; ++item) {
      const int channel = static_cast<int>(item / sequences % parts) * rows;
      worker.run(static_cast<int>(item % sequences), static_cast<int>(item / sequences / parts),
                 channel, lesser(rows, head_dim - channel));
    }
  });
}

}  // namespace plait::delta_prefill
