// What the Python package asks of the library, apart from the public operations.
#include "module.h"

#include "bench/floor.h"
#include "core/checks.h"
#include "plait/log_shape.h"
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/threads.h"

namespace plait::binding {

PLAIT_EXPORT(set_action) {
  static constexpr std::array actions{"run", "explain", "list", "compile", "precompile"};
  const int action = choose("action", in.get<std::string_view>("action"), actions);
  const auto target = in.get<std::optional<std::string_view>>("target");
  current_request().target = target ? std::optional(Target::named(*target)) : std::nullopt;
  current_request().action = static_cast<Request::Action>(action);
  return none();
}

PLAIT_EXPORT(last_plan) {
  const Plan& plan = current_request().plan;
  return own(Py_BuildValue("ssss(lll)iilNN", to_string(plan).c_str(), plan.algorithm.c_str(),
                           plan.target.name().c_str(), plan.kernel.c_str(), plan.grid[0],
                           plan.grid[1], plan.grid[2], plan.threads, plan.shared_bytes,
                           plan.workspace_bytes, PyBool_FromLong(plan.dependent_launch ? 1 : 0),
                           PyList_AsTuple(to_python(plan.notes).get())));
}

PLAIT_EXPORT(last_kernels) { return to_python(current_request().kernels); }

PLAIT_EXPORT(set_tuning) {
  Tuning tuning;
  for (i64 left = in.get<i64>("count"); left > 0; --left) {
    const auto name = in.get<std::string_view>("name");
    tuning.set(std::string(name), static_cast<int>(in.get<i64>("value")));
  }
  current_request().tuning = tuning;
  return none();
}

PLAIT_EXPORT(log_width) {
  const LogSizes sizes{in.get<std::string_view>("recurrence"),
                       in.get<i64>("heads"),
                       in.get<i64>("head_dim"),
                       in.get<i64>("dstate"),
                       in.get<i64>("groups"),
                       in.get<i64>("element_bytes"),
                       in.get<i64>("length")};
  return own(PyLong_FromLong(log_shape(sizes)[2]));
}

PLAIT_EXPORT(move_bytes) {
  bench::FloorArgs args;
  in.read("from", args.from);
  in.read_writable("to", args.to);
  in.read("also", args.also);
  return call<bench::Floor>(args, in);
}

PLAIT_EXPORT(set_batch_invariant) {
  set_batch_invariant(in.get<bool>("on"));
  return none();
}

PLAIT_EXPORT(is_batch_invariant) { return own(PyBool_FromLong(is_batch_invariant() ? 1 : 0)); }

PLAIT_EXPORT(add_compiler_folder) {
  Compiler::add_search_folder(in.get<std::string_view>("folder"));
  return none();
}

PLAIT_EXPORT(set_hosts_cuda) {
  Compiler::set_hosts_cuda(static_cast<int>(in.get<i64>("major")));
  return none();
}

PLAIT_EXPORT(cpu_info) {
  return own(Py_BuildValue("is", cpu_threads(), cpu_has_avx2() ? "avx2" : "portable"));
}

PLAIT_EXPORT(gpu_info) {
  std::vector<std::string> lines;
  for (const auto& [handle, name, target] : Driver::get().gpus) {
    lines.push_back(concat("cuda:", lines.size(), ' ', name, ", ", target.name(), ", ",
                           target.sm_count, " SMs"));
  }
  const int version = Driver::installed_version();
  lines.push_back(concat("driver for CUDA ", version / 1000, '.', version % 1000 / 10));
  return to_python(lines);
}

PLAIT_EXPORT(compiler_info) {
  return to_python({Compiler::get().version(), Compiler::get().path()});
}

PLAIT_EXPORT(cache_folder) {
  const auto folder = DiskCache::default_folder();
  return folder ? own(PyUnicode_DecodeFSDefault(folder->c_str())) : none();
}

}  // namespace plait::binding
