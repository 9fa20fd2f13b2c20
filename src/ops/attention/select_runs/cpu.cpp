// The CPU back end. A thread takes a range of tokens, and scores a few at a time so that they share
// the keys. The vector loop is in cpu_scores_simd.cpp.
#include <algorithm>
#include <functional>
#include <span>

#include "cpu/numbers.h"
#include "ops/attention/cpu_queries.h"
#include "ops/attention/select_runs/cpu_scores.h"
#include "ops/attention/select_runs/operation.h"
#include "runtime/threads.h"

namespace plait::selection {
namespace {

int& entry_of(const Params& p, int sequence, i64 token, int rank) {
  return *reinterpret_cast<int*>(p.out.at(sequence, token, rank));
}

class Selector {
 public:
  static constexpr int most_tokens = 8;

  Selector(const Problem& problem, const Launch& plan)
      : c_(problem.config), p_(problem.params), score_keys_(PLAIT_PICK_ISA(plan, score_keys)) {}

  void select(const Sequence& s, int first, int tokens) {
    std::array<int, most_tokens> runs{};
    for (int i = 0; i < tokens; ++i) {
      runs[i] = p_.batch.complete_runs(p_.batch.visible_tokens(s, first + i));
    }
    const int most = std::ranges::max(runs);
    const i64 stride = round_up(most, CpuScores::keys);
    scores_.resize(tokens * stride);
    if (most > p_.top_k) score(s, first, tokens, most, stride);
    for (int i = 0; i < tokens; ++i) {
      write_best(s.index, s.first_token + first + i,
                 std::span(scores_).subspan(i * stride, runs[i]));
    }
  }

 private:
  void score(const Sequence& s, int first, int tokens, int runs, i64 stride) {
    q_.resize(i64{tokens} * c_.heads * c_.head_dim);
    for (int row = 0; row < tokens * c_.heads; ++row) {
      cpu::widen(c_.dtype, p_.q.at(s.index, s.first_token + first + row / c_.heads, row % c_.heads),
                 size_of(c_.dtype), c_.head_dim, &q_[i64{row} * c_.head_dim]);
    }
    const auto entry = [&](int run) {
      return p_.batch.page_table(s.index, p_.page_size.quotient(run));
    };
    CpuScores work{c_.dtype, c_.heads, c_.head_dim, tokens, q_.data(), {}, nullptr, stride};
    for (int run = 0; run < runs; run += CpuScores::keys) {
      for (int i = 0; i < CpuScores::keys; ++i) {
        work.k[i] = run + i < runs ? p_.key(entry(run + i), run + i) : nullptr;
      }
      work.scores = &scores_[run];
      score_keys_(work);
    }
  }

  void write_best(int sequence, int token, std::span<const float> scores) {
    const int runs = static_cast<int>(scores.size());
    const bool all = runs <= p_.top_k;
    float least = 0;
    i64 ties = 0;
    if (!all) {
      ranked_.assign(scores.begin(), scores.end());
      const auto last = ranked_.begin() + p_.top_k - 1;
      std::nth_element(ranked_.begin(), last, ranked_.end(), std::greater{});
      least = *last;
      ties = std::count(ranked_.begin(), last + 1, least);
    }
    int rank = 0;
    for (int run = 0; run < runs; ++run) {
      if (all || scores[run] > least || (scores[run] == least && ties-- > 0)) {
        entry_of(p_, sequence, token, rank++) = run;
      }
    }
    while (rank < p_.top_k) entry_of(p_, sequence, token, rank++) = -1;
  }

  const Config& c_;
  const Params& p_;
  void (*score_keys_)(const CpuScores&);
  std::vector<float> q_, scores_, ranked_;
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Params& p = problem.params;
  // Later tokens see more runs, so each thread takes every so-many-th group.
  constexpr int group = Selector::most_tokens;
  const i64 tokens = p.batch.all_tokens();
  const i64 step = tokens >= i64{group} * cpu_threads() ? group : 1;
  const i64 workers = lesser<i64>(cpu_threads(), ceil_div(tokens, step));
  parallel_for(workers, 1, [&](i64 begin, i64 end) {
    Selector selector(problem, plan);
    for (i64 worker = begin; worker < end; ++worker) {
      for (i64 token = worker * step; token < tokens; token += workers * step) {
        for_sequences_among(p.batch, token, token + step, [&](const Sequence& s, int from, int to) {
          selector.select(s, from, to - from);
        });
      }
    }
  });
  p.batch.packing.for_unowned(0, 1, [&](i64 token) {
    for (int rank = 0; rank < p.top_k; ++rank) entry_of(p, 0, token, rank) = -1;
  });
}

}  // namespace plait::selection
