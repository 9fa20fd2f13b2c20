// Asks PyTorch what it is doing on this thread. Every call asks, and from Python the questions take
// twice as long.
#include "module.h"

namespace plait::binding {
namespace {

bool is_yes(PyObject* question) { return own(PyObject_CallNoArgs(question)).get() == Py_True; }

// It keeps what it holds for ever, since Python may be gone by the time that statics are destroyed.
struct Questions {
  PyObject *dispatch_modes, *has_function_mode, *has_gradients;
  PyObject* is_jit_tracing;  // Null if this PyTorch has no torch.jit.trace.
  PyObject* requires_grad;
};

Questions find_questions() {
  const Object state = own(PyImport_ImportModule("torch._C"));
  const auto find = [&](const char* name) {
    return own(PyObject_GetAttrString(state.get(), name)).release();
  };
  const bool has_jit = PyObject_HasAttrString(state.get(), "_is_tracing") != 0;
  return {find("_len_torch_dispatch_stack"), find("_is_torch_function_mode_enabled"),
          find("is_grad_enabled"), has_jit ? find("_is_tracing") : nullptr,
          own(PyUnicode_InternFromString("requires_grad")).release()};
}

const Questions& questions() {
  // The GIL guards it. A static's own lock could deadlock with that, which an import may release.
  static Questions found{};
  if (found.requires_grad == nullptr) found = find_questions();
  return found;
}

bool has_mode(const Questions& ask) {
  return PyLong_AsLong(own(PyObject_CallNoArgs(ask.dispatch_modes)).get()) != 0 ||
         is_yes(ask.has_function_mode) ||
         (ask.is_jit_tracing != nullptr && is_yes(ask.is_jit_tracing));
}

bool any_requires_grad(const Questions& ask, PyObject* operands) {
  for (Py_ssize_t i = PyTuple_Size(operands); i-- > 0;) {
    PyObject* operand = PyTuple_GetItem(operands, i);
    if (operand == Py_None) continue;
    const Object answer(PyObject_GetAttr(operand, ask.requires_grad));
    if (!answer) PyErr_Clear();  // It is not PyTorch's.
    if (answer.get() == Py_True) return true;
  }
  return false;
}

}  // namespace

// Given a tuple of operands: 1 if a mode or torch.jit.trace sees this thread's operators, plus 2 if
// autograd would record a result of those.
PLAIT_EXPORT(torch_observers) {
  const Questions& ask = questions();
  PyObject* operands = in.next();
  if (!PyTuple_Check(operands)) fail<TypeError>("operands is not a tuple; expected one");
  const bool recorded = is_yes(ask.has_gradients) && any_requires_grad(ask, operands);
  return own(PyLong_FromLong((has_mode(ask) ? 1 : 0) + (recorded ? 2 : 0)));
}

}  // namespace plait::binding
