// The benchmark's floor, launched like any operation. It is in the Python package only.
#pragma once

#include "bench/floor_params.h"
#include "runtime/operation.h"

namespace plait::bench {

/// Reads `from` once and writes it, with a bit flipped, to each copy in `to`, which may be `from`.
/// With no copies it only reads.
struct FloorArgs {
  Tensor from;                   ///< uint8 [rows, bytes]
  Tensor to;                     ///< uint8 [rows, copies, bytes]
  std::optional<Tensor> also{};  ///< Like `from`, and read as well.
};

struct Floor {
  using Args = FloorArgs;
  struct Problem {
    Device device;
    Params params;
  };

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& /*problem*/, const Target& /*target*/) {
    return {};
  }
  static std::vector<Problem> traffic(const Problem& problem, const Target& /*target*/) {
    return {problem};
  }
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::bench
