// Exports functions to Python, as members of `plait._binding`.
#pragma once

#include "arguments.h"

#include <optional>

#include "runtime/operation.h"

namespace plait::binding {

/// What this thread's calls of an operation do.
struct Request {
  enum class Action { run, explain, list, compile, precompile };

  Action action = Action::run;
  std::optional<Target> target;
  Tuning tuning;
  Plan plan;                         ///< The answer to `explain`.
  std::vector<std::string> kernels;  ///< The answer to the last three.
};

Request& current_request();

/// Returns None; or, without running, the bytes of a workspace that the call needs and lacks.
template <Operation Op>
Object call(const typename Op::Args& args, const Arguments& from) {
  using Action = Request::Action;
  from.require_all_read();
  Request& request = current_request();
  i64 lacking = 0;
  Stream stream = from.stream();
  without_gil([&] {
    if (request.action == Action::run) {
      lacking = operation::try_to_run<Op>(args, stream, request.tuning);
    } else if (request.action == Action::explain) {
      request.plan = operation::explain<Op>(args, request.target, request.tuning, stream);
    } else {
      const auto found = operation::kernels<Op>(
          args, request.target, request.action != Action::compile, request.tuning, stream);
      request.kernels = request.action == Action::list ? found.names() : found.store();
    }
  });
  return lacking > 0 ? own(PyLong_FromLong(lacking)) : none();
}

using Body = Object (*)(Arguments&);
using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

/// Runs `body`, and turns an exception into the Python error of the same name.
PyObject* guard(Body body, PyObject* const* values, Py_ssize_t count);

bool add_function(const char* name, FastCall function);

}  // namespace plait::binding

// Opens the definition of an exported function, whose body reads from `in`.
#define PLAIT_EXPORT(name)                                                           \
  static Object name##_body(Arguments& in);                                          \
  [[maybe_unused]] static const bool name##_added =                                  \
      add_function(#name, [](PyObject*, PyObject* const* values, Py_ssize_t count) { \
        return guard(name##_body, values, count);                                    \
      });                                                                            \
  static Object name##_body([[maybe_unused]] Arguments& in)
