#include "ops/mamba/selective_state_update/operation.h"

namespace plait {

void selective_state_update(const SelectiveStateUpdateArgs& args, Stream stream) {
  operation::run<ssu::Op>(args, stream);
}

Plan explain(const SelectiveStateUpdateArgs& args, const std::optional<Target>& target) {
  return operation::explain<ssu::Op>(args, target);
}

std::vector<std::string> precompile(const SelectiveStateUpdateArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<ssu::Op>(args, target).store();
}

}  // namespace plait
