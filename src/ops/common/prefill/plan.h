// What the recurrent prefills share of their plans and launches.
#pragma once

#include <string>
#include <vector>

#include "core/checks.h"
#include "ops/common/prefill/tiles.h"
#include "runtime/launch.h"

namespace plait::prefill {

enum class Algorithm { automatic, sequential, mma, wgmma };
inline constexpr std::array algorithm_names{"auto", "sequential", "mma", "wgmma"};

inline const char* name_of(Algorithm algorithm) {
  return algorithm_names[static_cast<int>(algorithm)];
}

/// What a plan needs of a call, beside its Config and Params.
struct Layout {
  Device device;
  int heads, groups;
  const char* tensor_names;  ///< The names of x, B, C, z and out, for messages.
  const char* untileable;    ///< The operation's own reason why tensor cores cannot serve, or null.
  View<3> decays;            ///< KDA's gates, if they can move as k does.
  bool dense_decays;         ///< As in the delta rule's Config.
  bool strided;              ///< One of those has a last axis that is not contiguous.
  int alignment;             ///< Of their rows.
  bool mappable;             ///< They all fit tensor maps.
  bool paired;               ///< States' rows are contiguous, and aligned to two elements.
  Workspace workspace;
  Algorithm algorithm;
  int longest;   ///< `max_query_len`, or 0 if it is not known.
  int segments;  ///< How many to cut the tokens into, or 0 to leave that to the plan.
};

/// The Params are without the tensor maps and the split, and the Config has the call's fields only.
template <class C, class P>
struct Problem : Layout {
  C config;
  P params;
};

/// Sets the fields from `strided` to `paired`.
void describe_layout(const Config& c, const TiledParams& p, Layout& layout);

/// `automatic` on the CPU. Throws if a forced algorithm cannot serve.
Algorithm choose_algorithm(const Config& c, const Layout& layout, const Target& target);

/// Sets the plan's fields that follow from the layout.
void plan_copies(Config& c, const Layout& layout, Algorithm algorithm, const Tuning& tune);

std::vector<std::string> notes_of(const Config& c, const Params& p, const Layout& layout,
                                  const Target& target);

/// Whether that many units are better run in pairs. The batch-invariant mode keeps to one kernel.
inline bool exceeds_one_wave(i64 units, const Target& target) {
  return !target.batch_invariant && units > target.sm_count;
}

/// A plan is for this many even sequences: as many of the longest as the tokens would make.
///
/// Without its length, those that all run at once are taken to be even, since a cut costs launches
/// even if it finds nothing to cut. More run in pairs, which is slower for a long one and saves
/// about what those launches cost. So they are taken to hide one with most tokens.
template <class C, class P>
int even_sequences(const Problem<C, P>& problem, const Target& target) {
  const Packing& packing = problem.params.packing;
  const int sequences = greater(packing.sequences, 1);
  const int longest = problem.longest;
  const i64 units = i64{problem.heads} * problem.config.head_units() * sequences;
  if (longest == 0) return exceeds_one_wave(units, target) ? 1 : sequences;
  return static_cast<int>(clamped<i64>((packing.tokens + longest / 2) / longest, 1, sequences));
}

struct Split {
  int span = 0, segment_slots = 0;
  int first_weight = segment_weight;

  /// `span` is the most tokens that one block should run alone, or 0 for any number.
  static Split of(i64 tokens, int span) {
    return {span, span > 0 && tokens > span ? static_cast<int>(ceil_div<i64>(tokens, span)) : 0};
  }
};

/// One launch, with its own fields of Params.
struct Pass : Launch {
  int skipped_items = 0;
  bool first_segments_only = false;
};

/// Its `dependent` is for whichever launch comes first.
struct Schedule : Pass {
  Config config{};
  Split split;
  i64 summary_bytes = 0;  ///< For each unit of each segment slot.
  int summary_units = 0;
  int box_tokens = tile_size;  ///< Of the tensor maps.
  std::array<Pass, 3> before;  ///< Those that have threads run first, if there are segment slots.

  static Schedule of(const Launch& only) { return {{only}, {}, {}, 0, 0, tile_size, {}}; }
  bool is_one_launch() const { return split.segment_slots == 0; }
  std::vector<Kernel> kernels() const;
};

template <class C>
Launch launch_of(Algorithm algorithm, const KernelTemplate& source, const C& c, i64 across,
                 i64 items) {
  return {.algorithm = name_of(algorithm),
          .kernel = {source, c},
          .grid = grid_of(across, items),
          .threads = c.threads(),
          .shared_bytes = c.shared_bytes()};
}

/// Completes `p` from the plan, and launches the kernels with `params`, of which it is part.
void launch_all(const Layout& layout, const Schedule& plan, TiledParams& p, const void* params,
                Stream stream);

/// The problem at each class of alignment, tokens and sequences.
template <class C, class P>
std::vector<Problem<C, P>> traffic_of(const Problem<C, P>& problem) {
  std::vector<Problem<C, P>> problems;
  Problem<C, P> variant = problem;
  variant.longest = 0;
  const bool stateless =
      problem.config.initial == DType::none && problem.config.kept == DType::none;
  for (const int alignment : {2, 4, 8, 16}) {
    variant.alignment = alignment;
    for (const int layout : {0, 1, 2, 3}) {
      variant.paired = layout % 2 == 0 || stateless;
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

}  // namespace plait::prefill
