#include "ops/conv/causal_conv1d_prefill/operation.h"

namespace plait::conv_prefill {
namespace {

constexpr KernelTemplate tiled{"ops/conv/causal_conv1d_prefill/tiled.cuh", "conv_prefill", "tiled"};

i64 tiles_of(const Config& c, const Params& p) {
  return ceil_div<i64>(p.packing.tokens, c.tile_tokens());
}

i64 items_of(const Config& c, const Problem& problem) {
  return problem.params.packing.sequences + problem.rows * tiles_of(c, problem.params);
}

Launch launch_of(const Config& c, const Problem& problem, const Target& target) {
  return {.algorithm = "tiled",
          .kernel = {tiled, c},
          .grid = grid_of(ceil_div(problem.params.filter.channels, c.tile_channels()),
                          items_of(c, problem)),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes(),
          .dependent = problem.params.dependent && target.arch >= 90};
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  if (target.arch == 0) return {cpu_launch("simple", tune), {}, 0, {}};
  const Params& p = problem.params;
  Config c = problem.config;
  c.warps = tune("warps", 4);
  c.run = tune("run", 8);
  const bool few_registers =
      c.alignment == 16 && c.conv.width <= 4;  // Others would spill registers.
  c.resident = tune("resident", few_registers ? 4 : 1);
  const i64 token_bytes = greater<i64>(p.filter.channels * i64{size_of(c.conv.input)}, 1);
  const auto ahead = static_cast<int>(i64{tune("ahead_kib", 4096)} * 1024 / token_bytes);
  Schedule plan{launch_of(c, problem, target), c, ahead, {}};
  // A tile needs the inputs before it, which another block would be overwriting.
  plan.config.copying = problem.in_place;
  plan.copy = launch_of(plan.config, problem, target);
  if (problem.in_place) {
    plan.workspace_bytes =
        problem.rows * p.packing.tokens * p.filter.channels * size_of(c.conv.input);
  }
  return plan;
}

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  const Config& c = plan.config;
  Params p = problem.params;
  p.tiles = Divisor::of(static_cast<int>(greater<i64>(tiles_of(c, p), 1)));
  p.ahead = plan.ahead;
  p.items = static_cast<int>(items_of(c, problem));
  if (c.copying) {
    const i64 size = size_of(c.conv.input);
    const i64 tokens = p.packing.tokens;
    const i64 channels = p.filter.channels;
    p.out = {problem.workspace.data,
             {problem.rows > 1 ? tokens * channels * size : 0,
              c.along_tokens ? size : channels * size, c.along_tokens ? tokens * size : size}};
    launch(plan.copy, &p, problem.device, stream);
    std::swap(p.x, p.out);
  }
  launch(plan, &p, problem.device, stream);
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  std::vector<std::string> notes;
  note_dependent_launch(problem.params.dependent, target, notes);
  if (target.arch == 0) return notes;
  if (problem.config.alignment < 16) {
    notes.emplace_back(
        "x and out are not both contiguous along one axis in runs aligned to 16 bytes, so they "
        "move in smaller pieces");
  }
  if (problem.in_place) notes.emplace_back("out is x, so x is first copied to the workspace");
  return notes;
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems;
  // A lone token has no stride, and so lies along the channels.
  for (const bool along_tokens : {problem.config.along_tokens, false}) {
    for (const int alignment : {0, 4, 16}) {
      Config& c = problems.emplace_back(problem).config;
      c.along_tokens = along_tokens;
      c.alignment = alignment;
    }
  }
  return problems;
}

}  // namespace plait::conv_prefill
