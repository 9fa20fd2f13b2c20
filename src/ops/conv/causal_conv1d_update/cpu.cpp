// The CPU back end. A thread takes a range of (run of channels, sequence).
#include "cpu/numbers.h"
#include "ops/conv/causal_conv1d_update/operation.h"
#include "ops/conv/cpu_channels.h"
#include "runtime/threads.h"

namespace plait::conv_update {

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  constexpr int most = conv::CpuChannels::most;
  Config c = problem.config;
  c.tokens = step::max_tokens;
  const Params& p = problem.params;
  const i64 sequences = p.packing.sequences_to_visit();
  const i64 items = sequences * ceil_div(p.filter.channels, most);
  parallel_for(items, grain_for_bytes(i64{most} * 4 * c.conv.width), [&](i64 begin, i64 end) {
    conv::CpuChannels channels(c.conv, p.filter, plan);
    float y[step::max_tokens][most];
    float* lines[step::max_tokens];
    for (int t = 0; t < step::max_tokens; ++t) lines[t] = y[t];
    static constexpr std::array<float, most> zeros{};

    for (i64 item = begin; item < end; ++item) {
      const auto sequence = static_cast<int>(item % sequences);
      const int first = static_cast<int>(item / sequences) * most;
      const int count = lesser(most, p.filter.channels - first);
      const auto write = [&](i64 token, const float* line) {
        cpu::narrow(c.conv.input, line, count, p.out.at(sequence, token, first), p.out.stride[2]);
      };
      if (c.ragged) p.packing.for_unowned(sequence, [&](i64 token) { write(token, zeros.data()); });
      if (sequence >= p.batch) continue;

      const step::Tokens tokens = tokens_of(c, p, sequence);
      const bool live =
          source_slot(c, p, sequence, conv::read_indices(c, p, sequence).slot) != no_slot;
      if (live) {
        channels.enter(first, count);
        channels.run({c, p, p.pool, sequence, tokens.count, p.x.at(sequence, tokens.first, first),
                      p.x.stride[1], p.x.stride[2], lines, true});
      }
      for (i64 t = 0; t < tokens.end - tokens.first; ++t) {
        write(tokens.first + t, live && t < tokens.count ? y[t] : zeros.data());
      }
    }
  });
}

}  // namespace plait::conv_update
