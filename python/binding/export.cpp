#include "export.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include "core/checks.h"
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/threads.h"

namespace plait::binding {

namespace ffi = tvm::ffi;
using List = ffi::Array<ffi::Any>;

Request& current_request() {
  thread_local Request request;
  return request;
}

ffi::Any to_python(const std::vector<std::string>& names) { return List(names.begin(), names.end()); }

ffi::Any to_python(const Plan& plan) {
  return List{to_string(plan),      plan.algorithm,
              plan.target.name(),   plan.kernel,
              List(plan.grid.begin(), plan.grid.end()),
              plan.threads,         plan.shared_bytes,
              plan.workspace_bytes, plan.dependent_launch,
              to_python(plan.notes)};
}

int guard(ffi::Any (*function)(Arguments&), const TVMFFIAny* values, int count, TVMFFIAny* result) {
  try {
    Arguments arguments(values, count);
    *result = ffi::details::AnyUnsafe::MoveAnyToTVMFFIAny(function(arguments));
    return 0;
  } catch (const ValueError& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const TypeError& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

PLAIT_EXPORT(set_action) {
  static constexpr std::array actions{"run", "explain", "list", "compile", "precompile"};
  const int action = choose("action", in.get<std::string_view>("action"), actions);
  const auto target = in.get<std::optional<std::string_view>>("target");
  current_request().target = target ? std::optional(Target::named(*target)) : std::nullopt;
  current_request().action = static_cast<Request::Action>(action);
  return nullptr;
}

PLAIT_EXPORT(take_answer) { return std::exchange(current_request().answer, nullptr); }

PLAIT_EXPORT(set_tuning) {
  Tuning tuning;
  for (i64 left = in.get<i64>("count"); left > 0; --left) {
    const auto name = in.get<std::string_view>("name");
    tuning.set(std::string(name), static_cast<int>(in.get<i64>("value")));
  }
  current_request().tuning = tuning;
  return nullptr;
}

PLAIT_EXPORT(add_compiler_folder) {
  Compiler::add_search_folder(in.get<std::string_view>("folder"));
  return nullptr;
}

PLAIT_EXPORT(cpu_info) { return List{cpu_threads(), cpu_has_avx2() ? "avx2" : "portable"}; }

PLAIT_EXPORT(gpu_info) {
  List gpus;
  for (const auto& [handle, name, target] : Driver::get().gpus) {
    gpus.push_back(List{name, target.name(), target.sm_count});
  }
  return List{Driver::installed_version(), gpus};
}

PLAIT_EXPORT(compiler_info) { return List{Compiler::get().version(), Compiler::get().path()}; }

PLAIT_EXPORT(cache_folder) {
  const auto folder = DiskCache::default_folder();
  return folder ? ffi::Any(folder->string()) : nullptr;
}

}  // namespace plait::binding
