// The CPU back end. A thread takes a range of tokens.
#include "cpu/numbers.h"
#include "ops/attention/append_kv/operation.h"
#include "runtime/threads.h"

namespace plait::append {

void Op::run_on_cpu(const Problem& problem, const Launch& /*plan*/) {
  const Config& c = problem.config;
  const Params& p = problem.params;
  const auto store = [&](const View<4>& from, const View<4>& to, const Route& route, int head,
                         float scale) {
    std::array<float, attention::max_head_dim> values;
    cpu::widen(c.input, from.at(route.sequence, route.token, head), size_of(c.input), p.head_dim,
               values.data());
    for (int i = 0; i < p.head_dim; ++i) values[i] /= scale;
    cpu::narrow(c.cache, values.data(), p.head_dim, to.at(route.page, route.token_in_page, head),
                size_of(c.cache));
  };
  parallel_for(p.rows, grain_for_bytes(4L * p.cache.heads * p.head_dim), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const Route route = route_of(p, row);
      for (int head = 0; route.page != no_page && head < p.cache.heads; ++head) {
        store(p.k, p.cache.k, route, head, p.k_scale(0, head));
        store(p.v, p.cache.v, route, head, p.v_scale(0, head));
      }
    }
  });
}

}  // namespace plait::append
