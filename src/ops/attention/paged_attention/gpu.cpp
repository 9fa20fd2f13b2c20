// Completes the kernels' parameters from the plan, and launches them.
#include "ops/attention/paged_attention/operation.h"
#include "runtime/tensor_map.h"

namespace plait::attention {

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(problem.device.index);
  const CurrentGpu current(driver, gpu);
  Params p = plan.complete(problem);
  if (const Config& c = plan.config; c.bulk) {
    const PageBox box{granule, c.heads, c.box_lines(), c.line_bytes()};
    p.k_map = page_map(driver, p.cache.k, problem.cache_bytes(), box);
    p.v_map = page_map(driver, p.cache.v, problem.cache_bytes(), box);
  }
  load_kernel(driver, gpu, plan.merge.kernel);  // If it is missing, nothing is to be written.
  launch(plan, &p, problem.device, stream);
  launch(plan.merge, &p, problem.device, stream);
}

}  // namespace plait::attention
