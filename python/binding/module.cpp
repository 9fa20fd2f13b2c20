#include "module.h"

namespace plait::binding {
namespace {

std::vector<PyMethodDef>& functions() {
  static std::vector<PyMethodDef> list;
  return list;
}

void raise(PyObject* kind, const std::exception& error) {
  const Object message(PyUnicode_DecodeFSDefault(error.what()));  // It may quote any path.
  if (message) PyErr_SetObject(kind, message.get());
}

}  // namespace

Request& current_request() {
  thread_local Request request;
  return request;
}

PyObject* guard(Body body, PyObject* const* values, Py_ssize_t count) {
  try {
    Arguments arguments({values, static_cast<std::size_t>(count)});
    Object result = body(arguments);
    arguments.require_all_read();
    return result.release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const ValueError& error) {
    raise(PyExc_ValueError, error);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  } catch (const std::exception& error) {
    raise(PyExc_RuntimeError, error);
  }
  return nullptr;
}

bool add_function(const char* name, FastCall function) {
  const auto erased = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  functions().push_back({name, erased, METH_FASTCALL, nullptr});
  return true;
}

}  // namespace plait::binding

PyMODINIT_FUNC PyInit__binding() {  // NOLINT(bugprone-reserved-identifier): Python sets the name.
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "plait._binding",
                                nullptr,
                                -1,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  plait::binding::functions().push_back({});
  definition.m_methods = plait::binding::functions().data();
  return PyModule_Create(&definition);
}
