#include "ops/common/step/cpu_storage.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/numbers.h"

namespace plait::step {

void CpuState::read(int head, int channel, float* row) const {
  cpu::widen(c_.state, row_at(head, channel), strides_[2], c_.dstate, row);
  if (!c_.scaled) return;
  const float scale = cpu::read(DType::float32, scale_at(head, channel));
  for (int n = 0; n < c_.dstate; ++n) row[n] *= scale;
}

void CpuState::write(int head, int channel, float* row) const {
  if (c_.scaled) {
    u32 largest = 0;  // As bits, a NaN is above every number.
    for (int n = 0; n < c_.dstate; ++n) largest = std::max(largest, bits_of(std::abs(row[n])));
    const RowScale found = RowScale::of(c_.state, float_of(largest));
    std::memcpy(scale_at(head, channel), &found.scale, sizeof found.scale);
    for (int n = 0; n < c_.dstate; ++n) row[n] = found.inverse == 0 ? 0 : row[n] * found.inverse;
  }
  if (c_.philox_rounds > 0) {
    u64 seed = 0;
    std::memcpy(&seed, seed_, sizeof seed);
    std::fill(row + c_.dstate, row + round_up(c_.dstate, 8), 0.0F);
    const auto first = static_cast<u32>((head * c_.head_dim + channel) * c_.dstate);
    for (int n = 0; n < c_.dstate; n += 8)
      round_eight_at_random(c_.state, row + n, first + n, seed, c_.philox_rounds);
  }
  cpu::narrow(c_.state, row, c_.dstate, row_at(head, channel), strides_[2]);
}

}  // namespace plait::step
