// The algorithms that dense and sparse attention both have.
#pragma once

#include "runtime/launch.h"

namespace plait::attention {

enum class Algorithm { automatic, portable, hopper };
inline constexpr std::array algorithm_names{"auto", "portable", "hopper"};

inline const char* name_of(Algorithm algorithm) {
  return algorithm_names[static_cast<int>(algorithm)];
}

/// `automatic` on the CPU. Throws if `wanted` cannot run on `target`.
inline Algorithm choose_algorithm(Algorithm wanted, const Target& target) {
  Algorithm fastest = target.arch == 90 ? Algorithm::hopper : Algorithm::portable;
  if (target.arch == 0) fastest = Algorithm::automatic;
  if (wanted == Algorithm::automatic) return fastest;
  if (wanted <= fastest) return wanted;
  if (target.arch == 0) refuse_algorithm(name_of(wanted), target, "it needs a GPU", {});
  refuse_algorithm(name_of(wanted), target, "it needs sm_90", {"portable"});
}

}  // namespace plait::attention
