#include "ops/attention/append_kv/operation.h"

namespace plait {

void append_kv(const AppendKvArgs& args, Stream stream) {
  operation::run<append::Op>(args, stream);
}

Plan explain(const AppendKvArgs& args, const std::optional<Target>& target) {
  return operation::explain<append::Op>(args, target);
}

std::vector<std::string> precompile(const AppendKvArgs& args, const std::optional<Target>& target) {
  return operation::kernels<append::Op>(args, target).store();
}

}  // namespace plait
