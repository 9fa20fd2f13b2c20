#include "ops/common/prefill/plan.h"

#include <algorithm>
#include <utility>

#include "runtime/tensor_map.h"

namespace plait::prefill {
namespace {

std::array<i64, 3> channel_shape(const Config& c, const Params& p, const Layout& layout) {
  return {p.packing.tokens, layout.heads, c.head_dim};
}

std::array<i64, 3> vector_shape(const Config& c, const Params& p, const Layout& layout) {
  return {p.packing.tokens, layout.groups, c.dstate};
}

bool serves(Algorithm algorithm, const Config& c, const Layout& layout, const Target& target) {
  if (target.arch == 0 || algorithm == Algorithm::sequential) return target.arch != 0;
  return (algorithm == Algorithm::mma || target.arch == 90) && c.input != DType::float32 &&
         layout.untileable == nullptr && !layout.strided;
}

// For an algorithm that does not serve.
std::string refusal(Algorithm algorithm, const Config& c, const Layout& layout,
                    const Target& target) {
  if (target.arch == 0) return "it needs a GPU";
  if (algorithm == Algorithm::wgmma && target.arch != 90) return "it needs sm_90";
  if (c.input == DType::float32) return "tensor cores need 16-bit inputs";
  if (layout.untileable != nullptr) return layout.untileable;
  return concat("tensor cores need stride 1 on the last axis of ", layout.tensor_names);
}

}  // namespace

void describe_layout(const Config& c, const TiledParams& p, Layout& layout) {
  layout.alignment = 16;
  layout.mappable = true;
  const auto include = [&](const View<3>& view, const std::array<i64, 3>& shape) {
    if (shape[2] > 1 && view.stride[2] != size_of(c.input) && shape[0] > 0) layout.strided = true;
    layout.alignment = lesser(layout.alignment, row_alignment(view));
    layout.mappable = layout.mappable && fits_tensor_map(view, shape);
  };
  include(p.x, channel_shape(c, p, layout));
  include(p.B, vector_shape(c, p, layout));
  include(p.C, vector_shape(c, p, layout));
  include(p.out, channel_shape(c, p, layout));
  if (c.z != DType::none) include(p.z, channel_shape(c, p, layout));
  const auto paired = [](const Pool& pool, DType dtype) {
    return row_alignment(pool.view) >= 2 * size_of(dtype) && pool.view.stride[3] <= size_of(dtype);
  };
  layout.paired =
      paired(p.initial, c.initial) && paired(p.final, c.kept) && paired(p.checkpoint, c.kept);
}

Algorithm choose_algorithm(const Config& c, const Layout& layout, const Target& target) {
  constexpr std::array fastest_first{Algorithm::wgmma, Algorithm::mma, Algorithm::sequential};
  const auto can = [&](Algorithm each) { return serves(each, c, layout, target); };
  if (layout.algorithm == Algorithm::automatic) {
    const auto* found = std::find_if(fastest_first.begin(), fastest_first.end(), can);
    return found != fastest_first.end() ? *found : Algorithm::automatic;
  }
  if (can(layout.algorithm)) return layout.algorithm;

  std::vector<const char*> serving;
  for (const Algorithm algorithm : fastest_first) {
    if (can(algorithm)) serving.push_back(name_of(algorithm));
  }
  refuse_algorithm(name_of(layout.algorithm), target, refusal(layout.algorithm, c, layout, target),
                   serving);
}

void plan_copies(Config& c, const Layout& layout, Algorithm algorithm, const Tuning& tune) {
  c.bulk = algorithm == Algorithm::wgmma && layout.mappable && tune("bulk", 1) != 0;
  c.alignment = layout.alignment;
  c.paired = layout.paired;
}

std::vector<std::string> notes_of(const Config& c, const Params& p, const Layout& layout,
                                  const Target& target) {
  std::vector<std::string> notes;
  note_dependent_launch(p.dependent, target, notes);
  if (target.arch == 0) return notes;
  if (!serves(Algorithm::mma, c, layout, target)) {
    notes.push_back(
        concat("this runs token by token, since ", refusal(Algorithm::mma, c, layout, target)));
    return notes;
  }
  if (layout.alignment < 16) {
    notes.push_back(concat("the rows of ", layout.tensor_names, " are aligned to ",
                           layout.alignment,
                           " bytes only, so they move in pieces of that size, not in bulk"));
  }
  if (target.batch_invariant) notes.emplace_back("in the batch-invariant mode, no sequence is cut");
  return notes;
}

std::vector<Kernel> Schedule::kernels() const {
  std::vector found{kernel};
  for (const Launch& each : before) {
    if (split.segment_slots > 0 && each.threads > 0) found.push_back(each.kernel);
  }
  return found;
}

void launch_all(const Layout& layout, const Schedule& plan, TiledParams& p, const void* params,
                Stream stream) {
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(layout.device.index);
  const CurrentGpu current(driver, gpu);
  const Config& c = plan.config;

  p.span = plan.split.span;
  p.segment_slots = plan.split.segment_slots;
  p.first_weight = plan.split.first_weight;
  p.summaries = {layout.workspace.data,
                 {plan.summary_bytes * plan.summary_units, plan.summary_bytes}};
  if (c.bulk) {
    const auto map_of = [&](const View<3>& view, const std::array<i64, 3>& shape) {
      return panel_map(driver, view, shape, plan.box_tokens);
    };
    p.x_map = map_of(p.x, channel_shape(c, p, layout));
    p.B_map = map_of(p.B, vector_shape(c, p, layout));
    p.C_map = map_of(p.C, vector_shape(c, p, layout));
    p.out_map = map_of(p.out, channel_shape(c, p, layout));
    if (c.gated()) p.z_map = map_of(p.z, channel_shape(c, p, layout));
    if (layout.dense_decays)
      p.z_map = map_of(layout.decays, {p.packing.tokens, layout.heads, c.dstate});
  }

  // The first launch releases the next only once all earlier work is done, so the others may read
  // their inputs while it runs.
  bool first = true;
  const auto enqueue = [&](Pass each) {
    if (each.is_empty()) return;
    each.dependent = first ? plan.dependent : gpu.target.arch >= 90;
    p.waits_first = std::exchange(first, false) && plan.dependent;
    p.skipped_items = each.skipped_items;
    p.first_segments_only = each.first_segments_only;
    launch(each, params, layout.device, stream);
  };
  for (const Pass& each : plan.before) {
    if (p.segment_slots > 0 && each.threads > 0) enqueue(each);
  }
  enqueue(static_cast<const Pass&>(plan));
}

}  // namespace plait::prefill
