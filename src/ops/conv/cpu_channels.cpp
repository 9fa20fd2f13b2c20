#include "ops/conv/cpu_channels.h"

#include <algorithm>

#include "cpu/numbers.h"

namespace plait::conv {
namespace {

void stage(DType dtype, const char* from, i64 stride, int count, float* line) {
  cpu::widen(dtype, from, stride, count, line);
  std::fill(line + count, line + round_up(count, 8), 0.0F);
}

}  // namespace

CpuChannels::CpuChannels(const Config& c, const Filter& filter, const Launch& plan)
    : c_(c), filter_(filter), convolve_(PLAIT_PICK_ISA(plan, convolve)) {
  staged_.channels = 0;
  staged_.width = c.width;
  staged_.silu = c.silu;
}

void CpuChannels::enter(int first, int count) {
  if (first == first_ && count == staged_.channels) return;
  first_ = first;
  staged_.channels = count;
  for (int i = 0; i < c_.width; ++i) {
    stage(c_.weight, filter_.weight.at(first, i), filter_.weight.stride[0], count,
          staged_.weight[i]);
  }
  stage(c_.bias, filter_.bias.at(first), filter_.bias.stride[0], count, staged_.bias);
}

void CpuChannels::load(const char* from, const i64* strides) {
  for (int i = 0; i <= c_.history; ++i) window_[i] = lines_[i];
  for (int i = 0; i < c_.history; ++i) {
    if (from == nullptr) {
      std::fill_n(lines_[i], most, 0.0F);
    } else {
      stage(c_.read, from + first_ * strides[0] + i * strides[1], strides[0], staged_.channels,
            lines_[i]);
    }
  }
}

void CpuChannels::store(const float* line, char* to, const i64* strides, int column) const {
  cpu::narrow(c_.kept, line, staged_.channels, to + first_ * strides[0] + column * strides[1],
              strides[0]);
}

void CpuChannels::store(char* to, const i64* strides) const {
  for (int i = 0; i < c_.history; ++i) store(window_[i], to, strides, i);
}

void CpuChannels::take(float* line, const char* x, i64 channel_stride, float* y) {
  stage(c_.input, x, channel_stride, staged_.channels, line);
  window_[c_.history] = line;
  if (y != nullptr) convolve_(staged_, &window_[c_.history + 1 - c_.width], y);
  std::rotate(window_.begin(), window_.begin() + 1, window_.begin() + c_.history + 1);
}

void CpuChannels::push(const char* x, i64 channel_stride, float* y) {
  take(window_[c_.history], x, channel_stride, y);
}

void CpuChannels::run(const Step& step) {
  const step::Protocol& s = step.protocol;
  const step::Routing& p = step.routing;
  const Source source =
      source_of(s, p, step.pool, step.sequence, read_indices(s, p, step.sequence));
  Targets targets;
  targets.read(s, p, step.sequence, step.count);
  char* state = step.keeps ? targets.state(s, p, step.pool, source.slot) : nullptr;
  char* windows = step.keeps ? targets.windows(s, p, step.pool, source.slot) : nullptr;

  const i64* strides = step.pool.state.stride + 1;
  load(source.window, strides);
  for (int i = 0; s.path && i < c_.history; ++i) {
    stage(c_.read,
          source.window + first_ * strides[0] + source.column(s, c_.history, i) * strides[1],
          strides[0], staged_.channels, lines_[i]);
  }
  std::array<Window, step::max_tokens + 1> after;
  after[0] = window_;
  for (int t = 0; t < step.count; ++t) {
    window_ = after[targets.parent(s, t) + 1];
    take(lines_[c_.history + t], step.x + t * step.token_stride, step.channel_stride,
         step.y != nullptr ? step.y[t] : nullptr);
    after[t + 1] = window_;
    if (windows != nullptr)
      store(windows + t * step.pool.windows.stride[1], step.pool.windows.stride + 2);
  }
  if (state == nullptr) return;
  if (Targets::is_plain(s, step.pool, state, source.slot, step.count)) return store(state, strides);
  for (int i = 1; step.count > 0 && i < c_.history + step.count; ++i)
    store(lines_[i], state, strides, i - 1);
}

}  // namespace plait::conv
