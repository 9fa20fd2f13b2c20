// What the CPU's inner loops work on: a run of one head's rows, and all of a sequence's tokens.
#pragma once

#include "ops/common/step/protocol.h"

namespace plait::step {

/// The rows in hand.
struct CpuPlace {
  int sequence, group, head, channel;
  Tokens tokens;
};

/// Everything is fp32. Vectors along dstate are padded with zeros, and in strip order unless the
/// state is transposed.
struct CpuRows {
  static constexpr int max_rows = 128;

  struct Lines {
    char* first;  ///< Null for a state that is not kept.
    i64 stride;
  };

  struct Token {
    alignas(32) float B[max_dstate];
    alignas(32) float C[max_dstate];
    alignas(32) float decay[max_dstate];  ///< For each row if `tied`, else along dstate.
    alignas(32) float x[max_rows];
    alignas(32) float input[max_rows];  ///< x as the family's inner loop takes it.
    alignas(32) float y[max_rows];      ///< Receives s . C
    float rate, key_scale;
    Lines slot, snapshot;
    int parent;
  };

  DType dtype;
  bool tied, transposed;
  int rows, dstate, count;
  Lines source;
  Token tokens[max_tokens];
};

}  // namespace plait::step
