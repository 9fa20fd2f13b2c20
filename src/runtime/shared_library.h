// A library opened at run time and never closed.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/text.h"
#include "plait/error.h"

namespace plait {

class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) fail<RuntimeError>(dlerror());
  }

  [[nodiscard]] bool has(const char* symbol) const { return dlsym(handle_, symbol) != nullptr; }

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) fail<RuntimeError>(path_, " is too old: it lacks ", symbol);
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace plait

#define PLAIT_BIND_ENTRY_POINT(symbol, ...) library.bind(api.symbol, #symbol);
