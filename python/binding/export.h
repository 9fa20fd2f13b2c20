// Exports functions to Python through tvm-ffi's calling convention.
#pragma once

#include <tvm/ffi/any.h>

#include <optional>

#include "arguments.h"
#include "runtime/operation.h"

namespace plait::binding {

/// What this thread's next calls of an operation do instead of running as planned.
struct Request {
  enum class Action { run, explain, list, compile, precompile };

  Action action = Action::run;
  std::optional<Target> target;
  Tuning tuning;
  tvm::ffi::Any answer;
};

Request& current_request();
tvm::ffi::Any to_python(const Plan& plan);
tvm::ffi::Any to_python(const std::vector<std::string>& names);

template <Operation Op>
tvm::ffi::Any call(const typename Op::Args& args, const Arguments& from) {
  auto& [action, target, tuning, answer] = current_request();
  if (action == Request::Action::run) {
    operation::run<Op>(args, from.stream(), tuning);
  } else if (action == Request::Action::explain) {
    answer = to_python(operation::explain<Op>(args, target, tuning));
  } else {
    const bool all_traffic = action != Request::Action::compile;
    const auto list = operation::kernels<Op>(args, target, all_traffic, tuning);
    answer = to_python(action == Request::Action::list ? list.names() : list.store());
  }
  return nullptr;
}

/// Runs `function`, and turns an exception into the Python error of the same name.
int guard(tvm::ffi::Any (*function)(Arguments&), const TVMFFIAny* values, int count,
          TVMFFIAny* result);

}  // namespace plait::binding

// Opens the definition of an exported function, whose body reads from `in`.
#define PLAIT_EXPORT(name)                                                                   \
  static tvm::ffi::Any name##_body(plait::binding::Arguments& in);                           \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values,         \
                                                     int32_t count, TVMFFIAny* result) {     \
    return plait::binding::guard(name##_body, values, count, result);                        \
  }                                                                                          \
  static tvm::ffi::Any name##_body([[maybe_unused]] plait::binding::Arguments& in)
