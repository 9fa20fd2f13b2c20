#include "ops/mamba/ssd_prefill/operation.h"

namespace plait {

void ssd_prefill(const SsdPrefillArgs& args, Stream stream) {
  operation::run<ssd::Op>(args, stream);
}

Plan explain(const SsdPrefillArgs& args, const std::optional<Target>& target) {
  return operation::explain<ssd::Op>(args, target);
}

std::vector<std::string> precompile(const SsdPrefillArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<ssd::Op>(args, target).store();
}

}  // namespace plait
