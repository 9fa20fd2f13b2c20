#include "ops/norm/gated_rms_norm/operation.h"

namespace plait {

void gated_rms_norm(const GatedRmsNormArgs& args, Stream stream) {
  operation::run<norm::Op>(args, stream);
}

Plan explain(const GatedRmsNormArgs& args, const std::optional<Target>& target) {
  return operation::explain<norm::Op>(args, target);
}

std::vector<std::string> precompile(const GatedRmsNormArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<norm::Op>(args, target).store();
}

}  // namespace plait
