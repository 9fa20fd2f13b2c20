// Completes the kernels' parameters from the plan, and launches them.
#include "ops/mamba/ssd_prefill/operation.h"
#include "runtime/tensor_map.h"

namespace plait::ssd {

void Op::run_on_gpu(const Problem& problem, const Schedule& plan, Stream stream) {
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(problem.device.index);
  const CurrentGpu current(driver, gpu);
  const Config& c = plan.config;

  Params p = problem.params;
  p.span = plan.span;
  p.stations = plan.stations;
  p.summaries = {problem.workspace.data,
                 {c.summary_bytes() * problem.heads * c.head_units(), c.summary_bytes()}};
  if (c.bulk) {
    p.x_map = panel_map(driver, p.x, problem.channel_shape());
    p.B_map = panel_map(driver, p.B, problem.vector_shape());
    p.C_map = panel_map(driver, p.C, problem.vector_shape());
    p.out_map = panel_map(driver, p.out, problem.channel_shape());
    if (c.gated()) p.z_map = panel_map(driver, p.z, problem.channel_shape());
  }

  Launch scan = static_cast<const Launch&>(plan);
  if (plan.stations > 0) {
    launch(plan.summary, &p, problem.device, stream);
    // The summary waited for all earlier work, so the scan may read its inputs while that runs.
    scan.dependent = gpu.target.arch >= 90;
  }
  launch(scan, &p, problem.device, stream);
}

}  // namespace plait::ssd
