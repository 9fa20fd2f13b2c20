// The CPU back end. A thread takes a KV head of one token at a time, and gathers that token's keys
// into the slices of paged_attention's vector loop.
#include <algorithm>
#include <utility>

#include "cpu/numbers.h"
#include "ops/attention/cpu_queries.h"
#include "ops/attention/paged_attention/cpu_slice.h"
#include "ops/attention/sparse_attention/operation.h"
#include "runtime/threads.h"

namespace plait::sparse {
namespace {

using attention::CpuSlice;
using attention::Place;
namespace portable = attention::portable;
namespace avx2 = attention::avx2;

class Gatherer {
 public:
  Gatherer(const Problem& problem, const Launch& plan)
      : c_(problem.config), p_(problem.params), attend_slice_(PLAIT_PICK_ISA(plan, attend_slice)) {
    slice_.dtype = c_.cache;
    slice_.head_dim = c_.head_dim;
    slice_.value_dim = c_.value_dim;
    slice_.soft_cap = 0;
  }

  void attend(const Sequence& s, int token, int kv_head) {
    list_keys(s, token);
    const int keys = static_cast<int>(keys_.size());
    for (int row = 0; row < c_.group; row += CpuSlice::max_rows) {
      const Place first{s.index, s.first_token + token, kv_head * c_.group + row};
      slice_.rows = lesser(c_.group - row, CpuSlice::max_rows);
      start(first, p_.logit_scale(s.index, kv_head) * log2_e);
      CpuSlice::Rows ahead = request(s.index, kv_head, 0);
      for (int i = 0; i < keys; i += CpuSlice::keys) {
        slice_.stored = std::exchange(ahead, request(s.index, kv_head, i + CpuSlice::keys));
        std::fill_n(slice_.visible, slice_.rows, (1U << lesser(keys - i, CpuSlice::keys)) - 1);
        attend_slice_(slice_);
      }
      finish(first, p_.v_scale(s.index, kv_head));
    }
  }

 private:
  void list_keys(const Sequence& s, int token) {
    const int visible = p_.batch.visible_tokens(s, token);
    const int complete = p_.batch.complete_runs(visible);
    const Indices listed = p_.runs_of(s.index);
    runs_.assign(1, complete);
    for (int rank = 0; rank < p_.top_k; ++rank) {
      const i64 run = listed(s.first_token + token, rank);
      if (run >= 0 && run < complete) runs_.push_back(static_cast<int>(run));
    }
    std::ranges::sort(runs_);
    runs_.erase(std::unique(runs_.begin(), runs_.end()), runs_.end());
    keys_.clear();
    const int length = p_.batch.run_length.value;
    for (const int run : runs_) {
      for (int key = run * length; key < lesser((run + 1) * length, visible); ++key) {
        keys_.push_back(key);
      }
    }
  }

  void start(const Place& first, float scale) {
    for (int row = 0; row < slice_.rows; ++row) {
      float* q = slice_.q[row];
      cpu::widen(c_.query, p_.q.at(first.sequence, first.token, first.head + row),
                 size_of(c_.query), c_.head_dim, q);
      std::transform(q, q + c_.head_dim, q, [&](float value) { return value * scale; });
      std::fill_n(slice_.outputs[row], c_.value_dim, 0.0F);
      slice_.stats[row] = {attention::empty_shift, 0};
    }
  }

  // Finds a slice's rows and starts fetching them.
  CpuSlice::Rows request(int sequence, int kv_head, int first) const {
    const attention::Cache& cache = p_.cache;
    const auto prefetch = [&](const char* row, int channels) {
      for (int offset = 0; offset < channels * size_of(c_.cache); offset += 64) {
        __builtin_prefetch(row + offset, 0, 2);
      }
      return row;
    };
    CpuSlice::Rows rows{};
    for (int i = 0; i < CpuSlice::keys && std::cmp_less(first + i, keys_.size()); ++i) {
      const int key = keys_[first + i];
      const int page =
          live_page(cache, p_.batch.page_table(sequence, cache.page_size.quotient(key)));
      if (page == no_page) continue;
      rows.k[i] = prefetch(cache.k.at(page, cache.page_size.remainder(key), kv_head), c_.head_dim);
      rows.v[i] = prefetch(cache.v.at(page, cache.page_size.remainder(key), kv_head), c_.value_dim);
    }
    return rows;
  }

  void finish(const Place& first, float scale) {
    std::array<float, attention::max_head_dim> gates;
    for (int row = 0; row < slice_.rows; ++row) {
      float* values = slice_.outputs[row];
      const float factor = slice_.stats[row].reciprocal() * scale;
      for (int i = 0; i < c_.value_dim; ++i) values[i] *= factor;
      if (c_.gate != DType::none && !keys_.empty()) {
        cpu::widen(c_.gate, p_.gate.at(first.sequence, first.token, first.head + row), 2,
                   c_.value_dim, gates.data());
        for (int i = 0; i < c_.value_dim; ++i) values[i] *= sigmoid(gates[i]);
      }
      cpu::narrow(c_.output, values, c_.value_dim,
                  p_.out.at(first.sequence, first.token, first.head + row), 2);
    }
  }

  const Config& c_;
  const Params& p_;
  void (*attend_slice_)(CpuSlice&);
  std::vector<int> runs_, keys_;
  CpuSlice slice_;
};

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Launch& plan) {
  const Config& c = problem.config;
  const Params& p = problem.params;
  const i64 tokens = p.batch.all_tokens();
  parallel_for(p.cache.heads * tokens, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Gatherer gatherer(problem, plan);
    for (i64 head = begin / tokens; head * tokens < end; ++head) {
      for_sequences_among(p.batch, greater<i64>(begin - head * tokens, 0), end - head * tokens,
                          [&](const Sequence& s, int from, int to) {
                            for (int token = from; token < to; ++token) {
                              gatherer.attend(s, token, static_cast<int>(head));
                            }
                          });
    }
  });
  p.batch.packing.for_unowned(0, 1, [&](i64 token) {
    for (int head = 0; head < p.cache.heads * c.group; ++head) {
      std::fill_n(p.out.at(0, token, head), 2 * c.value_dim, 0);
    }
  });
}

}  // namespace plait::sparse
