// The figures behind each choice are in docs/performance.md. They are from an H100; other
// architectures inherit them.
#include "core/checks.h"
#include "ops/mamba/ssd_prefill/operation.h"

namespace plait::ssd {
namespace {

constexpr const char* scope = "ssd";
constexpr std::array<KernelTemplate, 4> templates{{
    {},
    {"ops/mamba/ssd_prefill/sequential.cuh", scope, "sequential"},
    {"ops/mamba/ssd_prefill/mma.cuh", scope, "mma"},
    {"ops/mamba/ssd_prefill/wgmma.cuh", scope, "wgmma"},
}};

const char* name_of(Algorithm algorithm) { return algorithm_names[static_cast<int>(algorithm)]; }

// Why the algorithm cannot serve the problem, or null if it can.
const char* refusal(Algorithm algorithm, const Problem& problem, const Target& target) {
  const Config& c = problem.config;
  if (target.arch == 0) return "it needs a GPU";
  if (algorithm == Algorithm::sequential) return nullptr;
  if (algorithm == Algorithm::wgmma && target.arch != 90) return "it needs sm_90";
  if (c.input == DType::float32) return "tensor cores need 16-bit inputs";
  if (c.head_dim % 8 != 0 || c.dstate % 8 != 0) {
    return "tensor cores need head_dim and dstate to be multiples of 8";
  }
  if (problem.strided) return "tensor cores need stride 1 on the last axis of x, B, C, z and out";
  return nullptr;
}

Algorithm choose_algorithm(const Problem& problem, const Target& target) {
  constexpr std::array fastest_first{Algorithm::wgmma, Algorithm::mma, Algorithm::sequential};
  const auto serves = [&](Algorithm each) { return refusal(each, problem, target) == nullptr; };
  if (problem.algorithm == Algorithm::automatic) {
    const auto* found = std::find_if(fastest_first.begin(), fastest_first.end(), serves);
    return found != fastest_first.end() ? *found : Algorithm::automatic;  // None serves the CPU.
  }
  if (serves(problem.algorithm)) return problem.algorithm;

  std::vector<const char*> serving;
  for (const Algorithm algorithm : fastest_first) {
    if (serves(algorithm)) serving.push_back(name_of(algorithm));
  }
  refuse_algorithm(name_of(problem.algorithm), target, refusal(problem.algorithm, problem, target),
                   serving);
}

Launch launch_of(Algorithm algorithm, const Config& c, i64 across, i64 items) {
  return {.algorithm = name_of(algorithm),
          .kernel = {templates[static_cast<int>(algorithm)], c},
          .grid = grid_of(across, items),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes()};
}

int stages_that_fit(const Config& c, const Target& target) {
  return clamped(target.shared_bytes / c.stage_bytes(), 1, 4);
}

// The most tokens that one block should run alone, or 0 if no sequence is worth cutting.
int span_of(i64 tokens, int across, const Target& target) {
  // A summary costs about half of what its segment does, so fewer than four segments gain nothing;
  // and each segment reads all the summaries before it, so many cost more than they gain.
  const int segments = lesser(target.sm_count / across, 16);
  if (segments < 4 || tokens < (segments < 8 ? 2048 : 512)) return 0;
  return static_cast<int>(greater<i64>(round_up<i64>(ceil_div<i64>(tokens, segments), tile), 128));
}

Schedule plan_chunked(Algorithm algorithm, const Problem& problem, const Target& target,
                      const Tuning& tune) {
  const Packing& packing = problem.params.packing;
  Config c = problem.config;
  const bool hopper = algorithm == Algorithm::wgmma;
  c.bulk = hopper && problem.mappable && tune("bulk", 1) != 0;
  c.alignment = problem.alignment;
  c.paired = problem.paired;

  // Two units share the traffic and the product of B and C, but halve the blocks.
  const int units = problem.heads * c.head_units();
  const bool can_pair = hopper && c.panels() <= 2 && c.heads_per_group * c.head_units() % 2 == 0;
  const bool crowded = i64{units} * packing.sequences > target.sm_count;
  const bool cut_only_in_pairs = can_pair && span_of(packing.tokens, units, target) == 0 &&
                                 span_of(packing.tokens, units / 2, target) > 0 &&
                                 packing.tokens >= 4096;
  c.units = can_pair ? tune("units", crowded || cut_only_in_pairs ? 2 : 1) : 1;
  c.stages = lesser(tune("stages", 4), stages_that_fit(c, target));

  const int across = units / c.units;
  const int span = tune("span", span_of(packing.tokens, across, target));
  const int stations =
      span > 0 && packing.tokens > span ? static_cast<int>(ceil_div<i64>(packing.tokens, span)) : 0;
  Schedule plan{launch_of(algorithm, c, across, stations + packing.sequences_to_visit()),
                c,
                span,
                stations,
                {}};
  plan.workspace_bytes = c.summary_bytes() * units * stations;

  c.summary = true;
  c.D = c.z = c.kept = DType::none;
  c.stages = stages_that_fit(c, target);
  plan.summary = launch_of(algorithm, c, across, stations);
  return plan;
}

}  // namespace

Schedule Op::plan(const Problem& problem, const Target& target, const Tuning& tune) {
  const Algorithm algorithm = choose_algorithm(problem, target);
  const Config& c = problem.config;
  if (target.arch == 0) return {cpu_launch("chunked", tune), c, 0, 0, {}};
  if (algorithm != Algorithm::sequential) return plan_chunked(algorithm, problem, target, tune);
  const i64 across = i64{problem.heads} * ceil_div(c.head_dim, sequential_tile);
  return {
      launch_of(algorithm, c, across, problem.params.packing.sequences_to_visit()), c, 0, 0, {}};
}

std::vector<std::string> Op::notes(const Problem& problem, const Target& target) {
  if (target.arch == 0) return {};
  if (const char* reason = refusal(Algorithm::mma, problem, target)) {
    return {concat("this runs token by token, since ", reason)};
  }
  if (problem.alignment == 16) return {};
  return {concat("the rows of x, B, C, z or out are aligned to ", problem.alignment,
                 " bytes only, so they move in pieces of that size, not in bulk")};
}

std::vector<Problem> Op::traffic(const Problem& problem, const Target& /*target*/) {
  std::vector<Problem> problems;
  Problem variant = problem;
  for (const int alignment : {2, 4, 8, 16}) {
    variant.alignment = alignment;
    for (const int layout : {0, 1, 2, 3}) {
      variant.paired = layout % 2 == 0 || (problem.config.initial == DType::none &&
                                           problem.config.kept == DType::none);
      variant.mappable = layout / 2 == 0 && alignment == 16;
      for (const i64 tokens : {i64{1}, i64{1024}, i64{2048}, max_batch}) {
        variant.params.packing.tokens = tokens;
        for (const i64 sequences : {i64{1}, max_batch}) {
          variant.params.packing.sequences = static_cast<int>(sequences);
          problems.push_back(variant);
        }
      }
    }
  }
  return problems;
}

}  // namespace plait::ssd
