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

void scan_chunk(CpuChunk& chunk) {
  constexpr int size = CpuChunk::size;
  const int tokens = chunk.tokens;
  const auto C = [&](int q, int n) { return chunk.C[q][n]; };

  // Decays are running products, never differences of sums, so a huge step costs the rest nothing.
  alignas(64) float mixing[size][size];
  float entry[size];
  float since[size] = {};  // From each token to the current one; zero for those still to come.
  for (int q = 0; q < tokens; ++q) {
    entry[q] = (q > 0 ? entry[q - 1] : 1) * chunk.decays[q];
    for (float& decay : since) decay *= chunk.decays[q];
    since[q] = 1;
    __builtin_memcpy(mixing[q], since, sizeof since);
  }

  alignas(64) float B_transposed[mamba::max_dstate][size];
  for (int k = 0; k < round_up(tokens, 16); ++k) {
    for (int n = 0; n < chunk.dstate; ++n) B_transposed[n][k] = k < tokens ? chunk.B[k][n] : 0;
  }
  for (int q = 0; q < tokens; q += 4) {
    for (int k = 0; k <= q; k += 16) {
      multiply(q, k, chunk.dstate, C, B_transposed, [&](int row, int column, const Floats& scores) {
        cpu::store(&mixing[row][column], cpu::load<Floats>(&mixing[row][column]) * scores);
      });
    }
  }

  for (int channel = 0; channel < chunk.channels; channel += 16) {
    for (int q = 0; q < tokens; q += 4) {
      multiply(q, channel, chunk.dstate, C, chunk.state,
               [&](int row, int column, const Floats& sum) {
                 cpu::store(&chunk.y[row][column], sum * entry[row]);
               });
      multiply(
          q, channel, q + 4, [&](int row, int k) { return mixing[row][k]; }, chunk.x,
          [&](int row, int column, const Floats& sum) {
            cpu::store(&chunk.y[row][column], cpu::load<Floats>(&chunk.y[row][column]) + sum);
          });
    }
    for (int k = 0; k < tokens; ++k) {
      for (int i = 0; i < 16; ++i) chunk.x[k][channel + i] *= since[k];
    }
    for (int n = 0; n < chunk.dstate; n += 4) {
      multiply(
          n, channel, tokens, [&](int row, int k) { return B_transposed[row][k]; }, chunk.x,
          [&](int row, int column, const Floats& added) {
            float* state = &chunk.state[row][column];
            cpu::store(state, chunk.total_decay.advance(cpu::load<Floats>(state), added));
          });
    }
  }
}

}  // namespace plait::ssd::PLAIT_ISA
