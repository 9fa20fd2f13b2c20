// The causal convolution, and what host and device share of it. For each channel:
//
//   y[t] = silu(bias + sum over i < width of weight[i] * x[t - (width - 1) + i])
//
// A state's first `history` columns are the latest inputs, oldest first.
#pragma once

#include "core/activations.h"
#include "core/view.h"

namespace plait::conv {

inline constexpr int max_width = 8;
inline constexpr int max_history = 32;

struct Config {
  DType input, weight, bias;  ///< An absent tensor has DType::none.
  DType read, kept;           ///< Of the states.
  int width, history;
  bool silu;

  PLAIT_FIELDS(input, weight, bias, read, kept, width, history, silu)
};

struct Filter {
  View<2> weight;
  View<1> bias;
  int channels;
};

/// For a decode step.
struct Pool {
  View<3> state;    ///< [slot, channel, column]
  View<4> windows;  ///< [row, step, channel, column]
  int most_accepted;
};

}  // namespace plait::conv
