#include "runtime/kernel.h"

#include <functional>

namespace plait {

std::size_t Kernel::hash() const {
  const std::string_view bytes(reinterpret_cast<const char*>(values_.data()), sizeof(values_));
  return std::hash<std::string_view>{}(bytes) ^ std::hash<const void*>{}(source_);
}

std::string Kernel::symbol() const {
  std::string name = concat("plait_", source_->scope, '_', source_->function);
  for (std::size_t at = 0; (at = name.find("::")) != std::string::npos;)
    name.erase(at, 1)[at] = '_';
  return name;
}

std::string Kernel::take_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(lesser(name.size() + 2, names.size()));
  return name.ends_with(')') ? "" : concat('.', name);
}

Kernel::Settings Kernel::settings() const {
  Settings found;
  const int* next = values_.data();
  settings_("", next, found);
  return found;
}

std::string Kernel::name() const {
  return concat(source_->scope, "::", source_->function, '{', join(settings(), std::identity{}),
                '}');
}

std::string Kernel::program() const {
  std::string assignments;
  for (const std::string& setting : settings()) assignments += concat(" c", setting, ';');
  return concat("#include \"", source_->header, "\"\n",                                        //
                "namespace plait::", source_->scope, " {\n",                                   //
                "constexpr Config configured() { Config c{};", assignments, " return c; }\n",  //
                "constexpr Config config = configured();\n",                                   //
                "extern \"C\" __global__ void\n",                                              //
                "__launch_bounds__(config.threads(), config.blocks_per_sm())\n",               //
                symbol(), "(const __grid_constant__ Params params) {\n",                       //
                "  ", source_->function, "<config>(params);\n}\n}\n");
}

}  // namespace plait
