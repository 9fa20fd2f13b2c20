// A state's rows on the CPU, to and from fp32, in any dtype and order.
#pragma once

#include "ops/common/step/params.h"

namespace plait::step {

/// One state in the pool or among the snapshots.
class CpuState {
 public:
  /// `strides` are those of the heads, rows and columns, and `scale_strides` of the first two.
  CpuState(const Config& c, const Params& p, char* first, const i64* strides, char* scales,
           const i64* scale_strides)
      : c_(c),
        seed_(p.seed),
        first_(first),
        scales_(scales),
        strides_(strides),
        scale_strides_(scale_strides) {}

  static CpuState in_pool(const Config& c, const Params& p, i64 slot) {
    return {c, p, p.state.at(slot), p.state.stride + 1, p.scales.at(slot), p.scales.stride + 1};
  }

  void read(int head, int channel, float* row) const;
  /// It uses `row` up. That must have room for a whole number of eights.
  void write(int head, int channel, float* row) const;

 private:
  char* row_at(int head, int channel) const {
    return first_ + head * strides_[0] + channel * strides_[1];
  }
  char* scale_at(int head, int channel) const {
    return scales_ + head * scale_strides_[0] + channel * scale_strides_[1];
  }

  const Config& c_;
  const char* seed_;
  char *first_, *scales_;
  const i64 *strides_, *scale_strides_;
};

}  // namespace plait::step
