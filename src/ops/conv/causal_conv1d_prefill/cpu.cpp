// The CPU back end. A thread takes a run of channels through a sequence, token by token.
#include "cpu/numbers.h"
#include "ops/common/prefill/protocol.h"
#include "ops/conv/causal_conv1d_prefill/operation.h"
#include "ops/conv/cpu_channels.h"
#include "runtime/threads.h"

namespace plait::conv_prefill {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  constexpr int most = conv::CpuChannels::most;
  const conv::Config& c = problem.config.conv;
  const Params& p = problem.params;
  const i64 sequences = p.packing.sequences_to_visit();
  // Sequences vary fastest, so that each thread gets its share of a long one's channels.
  parallel_for(sequences * ceil_div(p.filter.channels, most), 1, [&](i64 begin, i64 end) {
    conv::CpuChannels channels(c, p.filter, plan);
    for (i64 item = begin; item < end; ++item) {
      const auto index = static_cast<int>(item % sequences);
      const int first = static_cast<int>(item / sequences) * most;
      const int count = lesser(most, p.filter.channels - first);
      std::array<float, most> y{};
      const auto write = [&](i64 token) {
        cpu::narrow(c.input, y.data(), count, p.out.at(index, token, first), p.out.stride[2]);
      };
      for_dead_rows(p, index, write);
      if (index >= p.packing.sequences) continue;
      const prefill::Sequence sequence = sequence_of(p, index);
      if (!sequence.live) continue;

      channels.enter(first, count);
      channels.load(sequence.initial, p.initial.view.stride + 1);
      const auto run = [&](int token, int /*length*/) {
        // Tokens lie far apart, where no hardware prefetcher follows.
        for (int n = 0; n < count; n += c.input == DType::float32 ? 16 : 32)
          __builtin_prefetch(p.x.at(index, token + 4, first + n));
        channels.push(p.x.at(index, token, first), p.x.stride[2], y.data());
        write(token);
      };
      walk(p, sequence, 0, sequence.length, 1, run, [&](char* slot, const prefill::Pool& pool) {
        channels.store(slot, pool.view.stride + 1);
      });
    }
  });
}

}  // namespace plait::conv_prefill
