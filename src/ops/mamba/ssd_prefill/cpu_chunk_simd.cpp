#include "cpu/simd.h"
#include "ops/mamba/ssd_prefill/cpu_chunk.h"

namespace plait::ssd::PLAIT_ISA {
namespace {

using cpu::Floats;

// For four rows from `row` and 16 columns from `column`, calls `finish(row, column, sums)` with
// each half of the sum over k < depth of left(row, k) * right[k].
template <int width, class Left, class Finish>
PLAIT_INLINE void multiply(int row, int column, int depth, Left left, const float (*right)[width],
                           Finish finish) {
  Floats sums[4][2] = {};
  for (int k = 0; k < depth; ++k) {
    const auto low = cpu::load<Floats>(&right[k][column]);
    const auto high = cpu::load<Floats>(&right[k][column + 8]);
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      const Floats factor = cpu::splat(left(row + r, k));
      sums[r][0] += factor * low;
      sums[r][1] += factor * high;
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) {
    finish(row + r, column, sums[r][0]);
    finish(row + r, column + 8, sums[r][1]);
  }
}

}  // namespace

void score_chunk(CpuChunk& chunk) {
  for (int k = 0; k < round_up(chunk.tokens, 16); ++k) {
    for (int n = 0; n < chunk.dstate; ++n)
      chunk.B_transposed[n][k] = k < chunk.tokens ? chunk.B[k][n] : 0;
  }
  const auto C = [&](int q, int n) { return chunk.C[q][n]; };
  const auto keep = [&](int q, int k, const Floats& sum) { cpu::store(&chunk.scores[q][k], sum); };
  for (int q = 0; q < chunk.tokens; q += 4) {
    for (int k = 0; k <= q; k += 16) multiply(q, k, chunk.dstate, C, chunk.B_transposed, keep);
  }
}

void scan_chunk(const CpuChunk& chunk, CpuUnit& unit, CpuState& state) {
  constexpr int size = CpuChunk::size;
  const int tokens = chunk.tokens;

  // Decays are running products, never differences of sums, so a huge step costs the rest nothing.
  alignas(64) float mixing[size][size];
  float from_start[size];
  float since[size] = {};  // From each token to the current one; zero for those still to come.
  for (int q = 0; q < tokens; ++q) {
    from_start[q] = (q > 0 ? from_start[q - 1] : 1) * unit.decays[q];
    for (float& decay : since) decay *= unit.decays[q];
    since[q] = 1;
    for (int k = 0; k < size; ++k) mixing[q][k] = since[k] * chunk.scores[q][k];
  }

  const auto C = [&](int q, int n) { return chunk.C[q][n]; };
  const auto M = [&](int q, int k) { return mixing[q][k]; };
  const auto B_transposed = [&](int n, int k) { return chunk.B_transposed[n][k]; };
  const auto add_to_y = [&](int q, int i, const Floats& sum) {
    cpu::store(&unit.y[q][i], cpu::load<Floats>(&unit.y[q][i]) + sum);
  };
  const mamba::ExactDecay decay = unit.total_decay;

  for (int channel = 0; channel < unit.channels; channel += 16) {
    auto& strip = state[channel / 16];
    const auto start_y = [&](int q, int i, const Floats& sum) {
      cpu::store(&unit.y[q][channel + i], sum * from_start[q]);
    };
    const auto advance = [&](int n, int i, const Floats& added) {
      float* kept = &strip[n][i - channel];
      cpu::store(kept, decay.advance(cpu::load<Floats>(kept), added));
    };
    for (int q = 0; q < tokens; q += 4) {
      multiply(q, 0, chunk.dstate, C, strip, start_y);
      multiply(q, channel, q + 4, M, unit.x, add_to_y);
    }
    for (int k = 0; k < tokens; ++k) {
      for (int i = channel; i < channel + 16; i += 8)
        cpu::store(&unit.x[k][i], cpu::load<Floats>(&unit.x[k][i]) * since[k]);
    }
    for (int n = 0; n < chunk.dstate; n += 4)
      multiply(n, channel, tokens, B_transposed, unit.x, advance);
  }
}

}  // namespace plait::ssd::PLAIT_ISA
