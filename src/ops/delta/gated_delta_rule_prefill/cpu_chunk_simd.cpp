#include "ops/common/step/cpu_walk.h"
#include "ops/delta/gated_delta_rule_prefill/cpu_chunk.h"

namespace plait::delta_prefill::PLAIT_ISA {
namespace {

using cpu::Strip;

// One pass over the state finishes token `t - 1` and starts token `t`. Returns the decayed S . k
// for that. The decay and the write go in together, so that a token rounds the state once.
template <bool finishes, bool starts>
PLAIT_INLINE Strip pass(CpuChunk& chunk, int t, int first_row, const Strip& u, CpuStrip& state) {
  Strip Sk{};
  Strip read{};
  for (int n = 0; n < chunk.key_dim; ++n) {
    Strip s = step::strip_at(state.value[n]);
    if constexpr (finishes) {
      s = s + (s * Strip::of(chunk.alpha_minus_1[t - 1][n]) + u * Strip::of(chunk.k[t - 1][n]));
      read = read + s * Strip::of(chunk.q[t - 1][n]);
    }
    if (finishes) cpu::store_strip<DType::float32>(reinterpret_cast<char*>(state.value[n]), s);
    if (starts) Sk = Sk + s * Strip::of(chunk.decayed_k[t][n]);
  }
  if (finishes)
    cpu::store_strip<DType::float32>(reinterpret_cast<char*>(&chunk.v[t - 1][first_row]), read);
  return Sk;
}

}  // namespace

void scan_chunk(CpuChunk& chunk, int first_row, CpuStrip& state) {
  Strip Sk = pass<false, true>(chunk, 0, first_row, Strip{}, state);
  for (int t = 1; t <= chunk.tokens; ++t) {
    const Strip u = Strip::of(chunk.beta[t - 1]) *
                    (step::strip_at(&chunk.v[t - 1][first_row]) + Sk * Strip::of(-1));
    Sk = t < chunk.tokens ? pass<true, true>(chunk, t, first_row, u, state)
                          : pass<true, false>(chunk, t, first_row, u, state);
  }
}

}  // namespace plait::delta_prefill::PLAIT_ISA
