// Python objects, through the stable ABI, so that one binary serves every Python.
#pragma once

#include <Python.h>

#include <memory>
#include <string>
#include <vector>

namespace plait::binding {

/// Unwinds to the exported function when a Python exception is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

/// Takes over the new reference that a C API call returned.
inline Object own(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Object(object);
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

inline Object to_python(const std::vector<std::string>& texts) {
  Object list = own(PyList_New(0));
  for (const std::string& text : texts) {
    if (PyList_Append(list.get(), own(PyUnicode_FromString(text.c_str())).get()) != 0) {
      throw PythonError{};
    }
  }
  return list;
}

/// Runs `work`, which must touch no Python object, while other Python threads go on.
template <class Work>
auto without_gil(const Work& work) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(),
                                                                          PyEval_RestoreThread);
  return work();
}

}  // namespace plait::binding
