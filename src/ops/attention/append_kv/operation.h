// append_kv, as runtime/operation.h drives it.
#pragma once

#include "ops/attention/append_kv/params.h"
#include "plait/attention.h"
#include "runtime/operation.h"

namespace plait::append {

struct Problem {
  Device device;
  Config config;
  Params params;
};

struct Op {
  using Args = AppendKvArgs;
  using Problem = append::Problem;

  static Problem check(const Args& args);
  static Launch plan(const Problem& problem, const Target& target, const Tuning& tune);
  static std::vector<std::string> notes(const Problem& problem, const Target& target);
  static std::vector<Problem> traffic(const Problem& problem, const Target& target);
  static void run_on_cpu(const Problem& problem, const Launch& plan);
};

}  // namespace plait::append
