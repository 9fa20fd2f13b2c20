#include "bench/floor.h"

#include "core/checks.h"
#include "runtime/threads.h"

namespace plait::bench {
namespace {

// A whole number of blocks on the GPU; on the CPU it stays in the nearest cache between copies.
constexpr i64 piece = 16384;

}  // namespace

Floor::Problem Floor::check(const Args& a) {
  require_rank("to", a.to, 3, 3, "[rows, copies, bytes]");
  const Axis rows{"rows", a.to.shape[0]};
  const Axis copies{"copies", a.to.shape[1]};
  const Axis bytes{"bytes", a.to.shape[2]};
  require_size("to", "rows", rows.size, 1, 65535);
  Checker checker;  // Both as inputs, because the pass may be in place.
  const Params p{bytes.size,
                 checker.input("from", a.from, {DType::uint8}, {rows, bytes}),
                 checker.input("to", a.to, {DType::uint8}, {rows, copies, bytes}),
                 static_cast<int>(rows.size),
                 static_cast<int>(copies.size),
                 checker.input("also", a.also, {DType::uint8}, {rows, bytes})};
  if (a.also) require_contiguous_rows("also", *a.also);
  require_contiguous_rows("from", a.from);
  require_contiguous_rows("to", a.to);
  if (bytes.size % piece != 0 || lesser(row_alignment(p.from), row_alignment(p.also)) < 16 ||
      row_alignment(p.to) < 16) {
    fail<ValueError>("from and to have rows of ", bytes.size, " bytes; expected a multiple of ",
                     piece, ", aligned to 16");
  }
  return {checker.device(), p};
}

Launch Floor::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  static constexpr KernelTemplate floor{"bench/floor.cuh", "bench", "floor"};
  if (target.arch == 0) return cpu_launch("floor", tune);
  const Params& p = problem.params;
  const Config config{.chunks = tune("chunks", 1),
                      .streaming = tune("streaming", 0) != 0,
                      .in_place = p.from.data == p.to.data && p.rows == 1 && p.copies == 1,
                      .read_only = p.copies == 0,
                      .two_sources = p.also.data != nullptr};
  const i64 block_bytes = 16L * config.chunks * Config::threads();
  return {.algorithm = "floor",
          .kernel = {floor, config},
          .grid = grid_of(p.bytes / block_bytes, p.rows),
          .threads = Config::threads()};
}

void Floor::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Params& p = problem.params;
  const i64 pieces = p.bytes / piece;
  parallel_for(p.rows * pieces, grain_for_bytes(piece), [&](i64 begin, i64 end) {
    for (i64 item = begin; item < end; ++item) {
      const i64 row = item / pieces;
      const i64 offset = item % pieces * piece;
      if (p.copies == 0) PLAIT_PICK_ISA(plan, read_bytes)(p.from.at(row) + offset, piece);
      if (p.also.data != nullptr) PLAIT_PICK_ISA(plan, read_bytes)(p.also.at(row) + offset, piece);
      for (int copy = 0; copy < p.copies; ++copy) {
        PLAIT_PICK_ISA(plan, flip_bytes)
        (p.from.at(row) + offset, p.to.at(row, copy) + offset, piece);
      }
    }
  });
}

}  // namespace plait::bench
