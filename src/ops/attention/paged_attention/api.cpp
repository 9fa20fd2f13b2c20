#include "ops/attention/paged_attention/operation.h"

namespace plait {

void paged_attention(const PagedAttentionArgs& args, Stream stream) {
  operation::run<attention::Op>(args, stream);
}

Plan explain(const PagedAttentionArgs& args, const std::optional<Target>& target) {
  return operation::explain<attention::Op>(args, target);
}

std::vector<std::string> precompile(const PagedAttentionArgs& args,
                                    const std::optional<Target>& target) {
  return operation::kernels<attention::Op>(args, target).store();
}

}  // namespace plait
