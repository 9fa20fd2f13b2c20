// A model's layers take turns with one plan, and planning is a tenth of a warm step's host time.
#include <tuple>

#include "ops/pool/layer_step/operation.h"

namespace plait::pool::step {
namespace {

// All that a plan may depend on. What it needs to know of addresses and strides is in the Config.
auto key_of(const Logged& call, layer::Algorithm algorithm, const Target& target) {
  static constexpr KernelTemplate unplanned{};
  const Params& p = call.params;
  return std::tuple(Kernel(unplanned, call.config), algorithm, target, p.groups, p.most,
                    p.packing.sequences, p.packing.tokens, p.packing.offsets.view.data == nullptr,
                    p.dependent, p.early);
}

}  // namespace

layer::Schedule cached_plan(const Logged& call, layer::Algorithm algorithm, const Target& target,
                            const Tuning& tune) {
  if (!tune.empty()) return plan_logged(call, algorithm, target, tune);
  const auto key = key_of(call, algorithm, target);
  thread_local std::pair<std::remove_const_t<decltype(key)>, layer::Schedule> last{};
  if (last.first != key) last = {key, plan_logged(call, algorithm, target, tune)};
  return last.second;
}

}  // namespace plait::pool::step
