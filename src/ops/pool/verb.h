// What a pool's verbs share: each is one kernel over some requests' slots in all the layers.
#pragma once

#include <algorithm>
#include <span>

#include "ops/pool/objects.h"
#include "ops/pool/verb_params.h"
#include "runtime/operation.h"
#include "runtime/threads.h"

namespace plait::pool {

Format format_of(const PoolData& pool);

/// Its Params lack the layers.
template <class Params>
struct VerbProblem {
  Device device;
  Params params;
  const PoolData* pool;
  const PoolData* into;  ///< Null unless the verb writes another pool.
  i64 blocks;            ///< For each request of each layer.
  bool dependent;
};

/// Checks the slots, and returns the axis of requests.
Axis check_requests(const PoolData& pool, const Tensor& slots, Checker& checker, Requests& p);

/// `Verb` has `kernel`, `warps`, `shared_bytes`, and `run_block(params, request, layer, block)`.
template <class Verb, class P>
struct VerbOp {
  using Problem = VerbProblem<P>;

  static Launch plan(const Problem& problem, const Target& target, const Tuning& /*tune*/) {
    if (target.arch == 0) return {.algorithm = "simple"};
    const Upkeep config{Verb::warps};
    const i64 layers = lesser(std::ssize(problem.pool->members), most_layers(problem));
    return {.algorithm = "simple",
            .kernel = {Verb::kernel, config},
            .grid = grid_of(problem.blocks * layers, problem.params.requests),
            .threads = config.threads(),
            .shared_bytes = Verb::shared_bytes,
            .dependent = problem.dependent && target.arch >= 90};
  }

  static void run_on_gpu(const Problem& problem, Launch plan, Stream stream) {
    for_batches(problem, [&](const P& params) {
      plan.grid[0] = problem.blocks * params.layers;
      launch(plan, &params, problem.device, stream);
    });
  }

  static void run_on_cpu(const Problem& problem, const Launch& /*plan*/) {
    for_batches(problem, [&](const P& p) {
      const i64 across = problem.blocks * p.layers;
      parallel_for(across * p.requests, Verb::grain, [&](i64 begin, i64 end) {
        for (i64 i = begin; i < end; ++i) {
          Verb::run_block(p, static_cast<int>(i / across), static_cast<int>(i % across % p.layers),
                          static_cast<int>(i % across / p.layers));
        }
      });
    });
  }

  static std::vector<std::string> notes(const Problem& problem, const Target& target) {
    std::vector<std::string> found;
    note_dependent_launch(problem.dependent, target, found);
    if (target.arch != 0 && std::ssize(problem.pool->members) > most_layers(problem))
      found.push_back(concat("it takes a launch for each ", most_layers(problem), " layers"));
    return found;
  }

  static std::vector<Problem> traffic(const Problem& problem, const Target& /*target*/) {
    return {problem};
  }

 private:
  static i64 most_layers(const Problem& problem) {
    return Requests::room / (problem.into == nullptr ? 1 : 2);
  }

  template <class Run>
  static void for_batches(const Problem& problem, Run run) {
    P params = problem.params;
    const i64 layers = std::ssize(problem.pool->members);
    for (i64 first = 0; first < layers; first += most_layers(problem)) {
      params.layers = static_cast<int>(lesser(layers - first, most_layers(problem)));
      for (int i = 0; i < params.layers; ++i) {
        params.memory[i] = problem.pool->members[first + i].memory;
        if (problem.into != nullptr)
          params.memory[params.layers + i] = problem.into->members[first + i].memory;
      }
      run(params);
    }
  }
};

}  // namespace plait::pool
