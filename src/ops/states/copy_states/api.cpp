#include "ops/states/copy_states/operation.h"

namespace plait {

void copy_states(const CopyStatesArgs& args, Stream stream) {
  operation::run<copy::Op>(args, stream);
}

Plan explain(const CopyStatesArgs& args, const std::optional<Target>& target) {
  return operation::explain<copy::Op>(args, target);
}

std::vector<std::string> precompile(const CopyStatesArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<copy::Op>(args, target).store();
}

}  // namespace plait
