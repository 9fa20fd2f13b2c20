// The CPU's inner loop: a run of one head's rows through all of a sequence's tokens.
#pragma once

#include "ops/mamba/selective_state_update/params.h"

namespace plait::ssu {

/// Everything is fp32. Vectors along dstate are in strip order, padded with zeros.
struct CpuRows {
  static constexpr int max_rows = 128;

  struct Rows {
    char* first;  ///< Null for a state that is not kept.
    i64 stride;
  };

  struct Token {
    alignas(32) float B[max_dstate];
    alignas(32) float C[max_dstate];
    alignas(32) float decay[max_dstate];  ///< For each row; if A is not tied, along the one row.
    float input[max_rows];                ///< dt * x
    float sums[max_rows];                 ///< Receives s . C
    Rows slot, snapshot;
    int parent;
  };

  DType dtype;
  bool tied;
  int rows, dstate, count;
  Rows source;
  Token tokens[max_tokens];
};

namespace portable {
void update_rows(CpuRows& work);
}
namespace avx2 {
void update_rows(CpuRows& work);
}

}  // namespace plait::ssu
