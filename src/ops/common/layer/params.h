// What a fused layer adds to a family's decode step: a convolution before it and a norm after.
//
// Each block of the step convolves what it needs. The window of a channel of x has one owner, who
// moves it on. Those of B and C are read by every block of a group, so they move on only once all
// those blocks are done with them. The norm has to wait for the same, so both are one "finish":
//
//   cluster   a group's blocks send their outputs to the first, which finishes the group
//   split     the blocks write their outputs, and a second launch finishes them in place
#pragma once

#include "ops/common/step/params.h"
#include "ops/conv/params.h"
#include "ops/norm/config.h"

namespace plait::layer {

struct LayerConfig {
  conv::Config conv;
  norm::Config norm;
  bool clustered;  ///< From the plan.

  PLAIT_FIELDS(conv, norm, clustered)
};

template <class Step>
struct Fused : Step, LayerConfig {
  PLAIT_FIELDS(Step(*this), LayerConfig(*this))

  /// A block finishes one part of a sequence: a group's norm groups, or else one norm group.
  constexpr bool finishes_by_group() const { return this->group_rows() % norm.size == 0; }
  constexpr int part_rows() const { return finishes_by_group() ? this->group_rows() : norm.size; }
  /// Its share of the channels of B and C.
  constexpr int part_channels() const {
    return static_cast<int>(ceil_div<i64>(i64{2} * this->dstate * part_rows(), this->group_rows()));
  }
  constexpr int shared_bytes() const {
    const int exchanged = 8 * this->tokens * (this->group_rows() + this->block_rows());
    return Step::shared_bytes() + (clustered ? exchanged + 256 : 0);
  }
};

struct LayerParams {
  conv::Pool pool;
  conv::Filter filter;
  int vector_channels[2], row_channels;  ///< Where B, C and x start among the convolution's.
  int groups;
  i64 x_gap;            ///< Bytes between one group's x and the next one's.
  View<3> gate;         ///< z, as [sequence, token, group]; its stride for the group is such a gap.
  View<1> norm_weight;  ///< By norm group.
  float eps;
};

/// B, C, x, z and out are contiguous along their last axis, and out along its heads too.
template <class Step>
struct FusedParams : Step, LayerParams {};

/// The second launch of a split is the same for every family.
using Config = Fused<step::Config>;
using Params = FusedParams<step::Params>;

/// One channel of the convolution, and its input at a sequence's token 0.
struct Input {
  int channel;
  const char* first;
};

/// Element `n` of a group's B, or with `which` 1 of its C.
template <class P>
PLAIT_INLINE Input vector_input(step::Config c, const P& p, int sequence, int group, int which,
                                int n) {
  const char* B = p.B.at(sequence, 0, group) + i64{n} * size_of(c.input);
  return {(which == 0 ? p.vector_channels[0] : p.vector_channels[1]) + group * c.dstate + n,
          which == 0 ? B : B + (p.C.data - p.B.data)};
}

/// `row` counts through all the heads.
template <class P>
PLAIT_INLINE Input row_input(step::Config c, const P& p, int sequence, int group, int row) {
  return {p.row_channels + row, p.x.at(sequence) + i64{row} * size_of(c.input) + group * p.x_gap};
}

template <class P>
PLAIT_INLINE const char* gate_at(step::Config c, const P& p, int sequence, i64 token, int row) {
  return p.gate.at(sequence, token, row / c.group_rows()) + i64{row} * size_of(c.input);
}

}  // namespace plait::layer
