#include "ops/common/step/cpu_walk.h"
#include "ops/delta/gated_delta_rule_prefill/cpu_window.h"

namespace plait::delta_prefill::PLAIT_ISA {
namespace {

using cpu::Strip;

// One pass over the state finishes token `t - 1` and starts token `t`. Returns the decayed S . k
// for that. The decay and the write go in together, so that a token rounds the state once.
template <bool finishes, bool starts>
PLAIT_INLINE Strip pass(CpuWindow& window, int t, int first_row, const Strip& written,
                        CpuStrip& state) {
  Strip recalled{};
  Strip read{};
  for (int n = 0; n < window.key_dim; ++n) {
    Strip s = step::strip_at(state.value[n]);
    if constexpr (finishes) {
      s = s + (s * Strip::of(window.change[t - 1][n]) + written * Strip::of(window.k[t - 1][n]));
      read = read + s * Strip::of(window.q[t - 1][n]);
    }
    if (finishes) cpu::store_strip<DType::float32>(reinterpret_cast<char*>(state.value[n]), s);
    if (starts) recalled = recalled + s * Strip::of(window.decayed_k[t][n]);
  }
  if (finishes)
    cpu::store_strip<DType::float32>(reinterpret_cast<char*>(&window.v[t - 1][first_row]), read);
  return recalled;
}

}  // namespace

void scan_window(CpuWindow& window, int first_row, CpuStrip& state) {
  Strip recalled = pass<false, true>(window, 0, first_row, Strip{}, state);
  for (int t = 1; t <= window.tokens; ++t) {
    const Strip written = Strip::of(window.beta[t - 1]) *
                          (step::strip_at(&window.v[t - 1][first_row]) + recalled * Strip::of(-1));
    recalled = t < window.tokens ? pass<true, true>(window, t, first_row, written, state)
                                 : pass<true, false>(window, t, first_row, written, state);
  }
}

}  // namespace plait::delta_prefill::PLAIT_ISA
