// A run of channels on one CPU thread. Inputs are staged in fp32, a line for each token.
#pragma once

#include <array>

#include "ops/conv/cpu_filter.h"
#include "ops/conv/protocol.h"
#include "runtime/launch.h"

namespace plait::conv {

class CpuChannels {
 public:
  static constexpr int most = CpuFilter::max_channels;

  CpuChannels(const Config& c, const Filter& filter, const Launch& plan);

  /// Takes up `count` channels from `first` on.
  void enter(int first, int count);

  /// Starts from the window at `from`, which is that of channel 0, or from zeros if that is null.
  /// `strides` are those of its channels and columns.
  void load(const char* from, const i64* strides);
  void store(char* to, const i64* strides) const;

  /// Takes the run's next input. If `y` is not null, it receives the output.
  void push(const char* x, i64 channel_stride, float* y);

  struct Step {
    const step::Protocol& protocol;
    const step::Routing& routing;
    const Pool& pool;
    int sequence, count;
    const char* x;  ///< The run's first input.
    i64 token_stride, channel_stride;
    float* const* y;  ///< A line for each token, or null for no outputs.
    bool keeps;       ///< Whether to store the windows.
  };

  /// A decode step of a sequence whose slot is live.
  void run(const Step& step);

 private:
  using Window = std::array<float*, max_history + 1>;

  void take(float* line, const char* x, i64 channel_stride, float* y);
  void store(const float* line, char* to, const i64* strides, int column) const;

  alignas(32) float lines_[max_history + step::max_tokens][most];
  CpuFilter staged_;
  Window window_{};  // Oldest first, then a spare line.
  const Config& c_;
  const Filter& filter_;
  void (*convolve_)(const CpuFilter&, const float* const*, float*);
  int first_ = -1;
};

}  // namespace plait::conv
