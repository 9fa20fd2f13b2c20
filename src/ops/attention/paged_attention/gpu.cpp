// Completes the kernels' parameters from the plan, and launches them.
#include <numeric>

#include "ops/attention/paged_attention/operation.h"
#include "runtime/tensor_map.h"

namespace plait::attention {

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  if (plan.is_empty()) return;
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(problem.device.index);
  const CurrentGpu current(driver, gpu);
  Params p = plan.complete(problem);
  if (const Config& c = plan.config; c.bulk) {
    const int joined = c.line_heads();
    // The widening of 64-byte lines takes them a granule at a time.
    const bool long_boxes = c.prefill && c.line_bytes() == 128;
    p.box_keys = long_boxes ? std::gcd(c.slice, p.cache.page_size.value) : granule;
    const PageBox box{p.box_keys, c.heads / joined, c.box_lines(), c.line_bytes() * joined};
    const auto [pages, tokens, heads, bytes] = problem.cache_bytes();
    const std::array shape{pages, tokens, heads / joined, bytes * joined};
    const auto map = [&](View<4> view) {
      view.stride[2] *= joined;
      return page_map(driver, view, shape, box);
    };
    p.k_map = map(p.cache.k);
    p.v_map = map(p.cache.v);
  }
  launch(plan, &p, problem.device, stream);
  launch(plan.merge, &p, problem.device, stream);
}

}  // namespace plait::attention
