#include "runtime/kernel.h"

#include <functional>

namespace plait {

std::size_t Kernel::hash() const {
  const std::string_view bytes(reinterpret_cast<const char*>(values_.data()), sizeof(values_));
  return std::hash<std::string_view>{}(bytes) ^ std::hash<const void*>{}(source_);
}

std::string Kernel::symbol() const {
  return concat("plait_", source_->scope, '_', source_->function);
}

std::string Kernel::name() const {
  return concat(source_->scope, "::", source_->function, format_(values_));
}

std::string Kernel::program() const {
  return concat("#include \"", source_->header, "\"\n",                           //
                "namespace plait::", source_->scope, " {\n",                      //
                "constexpr Config config", format_(values_), ";\n",               //
                "extern \"C\" __global__ void\n",                                 //
                "__launch_bounds__(config.threads(), config.blocks_per_sm())\n",  //
                symbol(), "(const __grid_constant__ Params params) {\n",          //
                "  ", source_->function, "<config>(params);\n}\n}\n");
}

}  // namespace plait
