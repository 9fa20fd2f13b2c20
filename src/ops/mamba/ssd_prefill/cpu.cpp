// The CPU back end. A thread takes a few units of one group through a sequence together. It stages
// each chunk's operands in fp32, and hands them to the matrix products in cpu_chunk_simd.cpp.
#include <algorithm>
#include <cstring>

#include "cpu/numbers.h"
#include "ops/common/prefill/protocol.h"
#include "ops/mamba/ssd_prefill/cpu_chunk.h"
#include "ops/mamba/ssd_prefill/operation.h"
#include "runtime/threads.h"

namespace plait::ssd {
namespace {

using Channels = std::array<float, tile_size>;

// Units that share one staging of B and C, and their product. Their states stay in a core's cache.
constexpr int max_bundle = 4;

class Worker {
 public:
  Worker(const Problem& problem, const Launch& plan)
      : c_(problem.config),
        p_(problem.params),
        score_chunk_(PLAIT_PICK_ISA(plan, score_chunk)),
        scan_chunk_(PLAIT_PICK_ISA(plan, scan_chunk)) {
    chunk_.dstate = round_up(c_.dstate, 4);
  }

  void run(int index, int first_unit, int units) {
    const auto for_units = [&](auto visit) {
      for (int i = 0; i < units; ++i) {
        enter_unit(first_unit + i);
        visit(states_[i]);
      }
    };
    for_dead_rows(p_, index, [&](i64 token) {
      for_units([&](CpuState& /*state*/) { write(token, Channels{}); });
    });
    if (index >= p_.packing.sequences) return;
    const prefill::Sequence sequence = sequence_of(p_, index);
    if (!sequence.live) return;

    for_units([&](CpuState& state) { load_state(sequence.initial, state); });
    const auto run_chunk = [&](int first, int length) {
      stage_group(first, length);
      score_chunk_(chunk_);
      for_units([&](CpuState& state) {
        stage_unit(first, length);
        scan_chunk_(chunk_, unit_, state);
        for (int t = 0; t < length; ++t) finish(first + t, t);
      });
    };
    walk(p_, sequence, 0, sequence.length, CpuChunk::size, run_chunk,
         [&](char* slot, const Pool& pool) {
           for_units([&](CpuState& state) { store_state(slot, pool, state); });
         });
  }

 private:
  void enter_unit(int unit) {
    head_ = unit / c_.head_units();
    channel_ = unit % c_.head_units() * tile_size;
    channels_ = lesser(tile_size, c_.head_dim - channel_);
    unit_.channels = round_up(channels_, 16);
  }

  // Calls `visit(stored, count, strip's values)` for each run of up to 16 channels at each dstate.
  template <class Visit>
  void for_runs(char* slot, const Pool& pool, CpuState& state, Visit visit) const {
    const i64* stride = pool.view.stride;
    for (int i = 0; i < channels_; i += 16) {
      char* first = slot + head_ * stride[1] + (channel_ + i) * stride[2];
      for (int n = 0; n < c_.dstate; ++n)
        visit(first + n * stride[3], lesser(16, channels_ - i), state[i / 16][n]);
    }
  }

  void load_state(char* slot, CpuState& state) const {
    for (auto& strip : state) std::memset(strip, 0, sizeof strip[0] * chunk_.dstate);
    if (slot == nullptr) return;
    for_runs(slot, p_.initial, state, [&](const char* from, int count, float* to) {
      cpu::widen(c_.initial, from, p_.initial.view.stride[2], count, to);
    });
  }

  void store_state(char* slot, const Pool& pool, CpuState& state) const {
    for_runs(slot, pool, state, [&](char* to, int count, const float* from) {
      cpu::narrow(c_.kept, from, count, to, pool.view.stride[2]);
    });
  }

  void stage_group(int first, int length) {
    const int group = head_ / c_.heads_per_group;
    chunk_.tokens = round_up(length, 4);
    for (int t = 0; t < chunk_.tokens; ++t) {
      const DType input = t < length ? c_.input : DType::none;
      cpu::widen(input, p_.B.at(first + t, group), p_.B.stride[2], c_.dstate, chunk_.B[t]);
      cpu::widen(input, p_.C.at(first + t, group), p_.C.stride[2], c_.dstate, chunk_.C[t]);
    }
  }

  void stage_unit(int first, int length) {
    const float A = cpu::read(c_.A, p_.A.at(head_));
    const float dt_bias = cpu::read(c_.dt_bias, p_.dt_bias.at(head_));
    cpu::widen(c_.D, p_.D.at(head_, channel_), p_.D.stride[1], channels_, D_.data());
    // Tokens lie far apart, where no hardware prefetcher follows. Asking for all at once overlaps
    // their misses.
    for (int t = 0; t < length; ++t) {
      for (const View<3>* view : {&p_.x, &p_.out}) {
        __builtin_prefetch(view->at(first + t, head_, channel_));
        __builtin_prefetch(view->at(first + t, head_, channel_ + channels_ - 1));
      }
    }
    std::array<float, CpuChunk::size> steps{};
    cpu::widen(c_.dt, p_.dt.at(first, head_), p_.dt.stride[0], length, steps.data());
    double log_decay = 0;
    for (int t = 0; t < chunk_.tokens; ++t) {
      const bool live = t < length;
      const float dt = live ? p_.step_size(steps[t], dt_bias) : 0;
      unit_.decays[t] = live ? mamba::decay_of(A, dt) : 1;
      log_decay += live ? double{A} * dt : 0;
      Channels& x = x_[t];
      cpu::widen(live ? c_.input : DType::none, p_.x.at(first + t, head_, channel_), p_.x.stride[2],
                 channels_, x.data());
      std::fill(x.begin() + channels_, x.end(), 0.0F);
      for (int i = 0; i < tile_size; ++i) unit_.x[t][i] = dt * x[i];
    }
    unit_.total_decay = mamba::ExactDecay::of(static_cast<float>(log_decay));
  }

  void finish(i64 token, int t) const {
    Channels y;
    y.fill(1);
    if (c_.z != DType::none) {
      cpu::widen(c_.z, p_.z.at(token, head_, channel_), p_.z.stride[2], channels_, y.data());
      std::transform(y.begin(), y.begin() + channels_, y.begin(), [](float z) { return silu(z); });
    }
    const bool skips = c_.D != DType::none;
    for (int i = 0; i < tile_size; ++i)
      y[i] = mamba::Readout{skips ? D_[i] * x_[t][i] : 0, y[i]}(unit_.y[t][i]);
    write(token, y);
  }

  void write(i64 token, const Channels& values) const {
    cpu::narrow(c_.input, values.data(), channels_, p_.out.at(token, head_, channel_),
                p_.out.stride[2]);
  }

  alignas(64) CpuState states_[max_bundle] = {};
  CpuChunk chunk_{};
  CpuUnit unit_{};
  std::array<Channels, CpuChunk::size> x_{};
  Channels D_{};
  const Config& c_;
  const Params& p_;
  void (*score_chunk_)(CpuChunk&);
  void (*scan_chunk_)(const CpuChunk&, CpuUnit&, CpuState&);
  int head_ = 0, channel_ = 0, channels_ = 0;
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const int group_units = problem.config.heads_per_group * problem.config.head_units();
  const i64 sequences = problem.params.packing.sequences_to_visit();
  const int bundle = clamped(group_units * problem.groups / cpu_threads(), 1, max_bundle);
  const int group_bundles = ceil_div(group_units, bundle);
  // Sequences vary fastest, so that each thread gets its share of a long one's units.
  parallel_for(sequences * problem.groups * group_bundles, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Worker worker(problem, plan);
    for (i64 item = begin; item < end; ++item) {
      const auto group = static_cast<int>(item / sequences / group_bundles);
      const int first = static_cast<int>(item / sequences % group_bundles) * bundle;
      worker.run(static_cast<int>(item % sequences), group * group_units + first,
                 lesser(bundle, group_units - first));
    }
  });
}

}  // namespace plait::ssd
