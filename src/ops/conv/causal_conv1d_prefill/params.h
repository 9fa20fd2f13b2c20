// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/divisor.h"
#include "ops/common/prefill/params.h"
#include "ops/conv/params.h"

namespace plait::conv_prefill {

/// A block owns a tile of tokens and channels, and moves it in 16-byte chunks.
struct Config {
  // From the call.
  conv::Config conv;
  bool along_tokens;  ///< Chunks lie along the tokens, and not along the channels.
  int alignment;      ///< Of every chunk of x and out: 16, 4, or 0 for elements at any stride.

  // From the plan.
  int warps;
  int run;       ///< A thread's chunks, which lie side by side along the other axis.
  int resident;  ///< Blocks to a multiprocessor, at least.
  bool copying;  ///< Only copies x to out.

  PLAIT_FIELDS(conv, along_tokens, alignment, warps, run, resident, copying)

  constexpr int threads() const { return 32 * warps; }
  constexpr int blocks_per_sm() const { return resident; }
  constexpr int chunk() const { return conv.input == DType::float32 ? 4 : 8; }
  constexpr int tile_tokens() const { return along_tokens ? 32 * chunk() : warps * run; }
  constexpr int tile_channels() const { return along_tokens ? warps * run : 32 * chunk(); }
  constexpr int shared_bytes() const {
    return 4 * (conv.width + 1) * tile_channels() + 2 * tile_tokens() + 32;
  }
};

struct Params : prefill::Params {
  View<3> x, out;  ///< [sequence, token, channel]; packed, they have stride 0 between sequences.
  conv::Filter filter;
  Divisor tiles;  ///< Along the token axis.
  int ahead;      ///< A block asks L2 for the tile that is this many tokens after its own; or 0.
  int items;      ///< Of the grid: one for each sequence, then one for each tile of each row.
};

}  // namespace plait::conv_prefill
