#include "ops/states/reset_states/operation.h"

namespace plait {

void reset_states(const ResetStatesArgs& args, Stream stream) {
  operation::run<reset::Op>(args, stream);
}

Plan explain(const ResetStatesArgs& args, const std::optional<Target>& target) {
  return operation::explain<reset::Op>(args, target);
}

std::vector<std::string> precompile(const ResetStatesArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<reset::Op>(args, target).store();
}

}  // namespace plait
