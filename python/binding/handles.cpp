#include "handles.h"

#include <unordered_map>

#include "module.h"
#include "ops/pool/objects.h"

namespace plait::binding {
namespace {

// No count or index that is passed by mistake is so large.
constexpr i64 first_number = i64{1} << 40;

// The GIL guards it.
std::unordered_map<i64, Handle> handles;

}  // namespace

Object new_handle(Handle handle) {
  static i64 next = first_number;
  handles.emplace(next, std::move(handle));
  return own(PyLong_FromLong(next++));
}

const Handle* find_handle(const char* name, PyObject* value) {
  static PyObject* const attribute = PyUnicode_InternFromString("_handle");
  const Object number(PyLong_CheckExact(value) ? Py_NewRef(value)
                                               : PyObject_GetAttr(value, attribute));
  const i64 key = number ? PyLong_AsLong(number.get()) : 0;
  if (const auto found = handles.find(key); found != handles.end()) return &found->second;
  PyErr_Clear();
  if (key >= first_number)
    fail<ValueError>(name, " has been freed; expected it to outlive any graph that calls it");
  return nullptr;
}

PLAIT_EXPORT(release_handle) {
  handles.erase(in.get<i64>("handle"));
  return none();
}

PLAIT_EXPORT(slot_bytes) { return own(PyLong_FromLong(slot_bytes(in.get<Pool>("pool")))); }

PLAIT_EXPORT(output_width) {
  return own(PyLong_FromLong(data_of("layer", in.get<Layer>("layer")).rows()));
}

// Its dtype, and the shape of a slot; or None.
PLAIT_EXPORT(pool_tensor) {
  const auto pool = in.get<Pool>("pool");
  const std::optional<Tensor> tensor = pool_tensor(pool, in.get<std::string_view>("list"), 0);
  if (!tensor) return none();
  Object shape = own(PyTuple_New(tensor->rank - 1));
  for (int axis = 1; axis < tensor->rank; ++axis)
    PyTuple_SetItem(shape.get(), axis - 1, own(PyLong_FromLong(tensor->shape[axis])).release());
  return own(Py_BuildValue("sN", to_string(tensor->dtype).c_str(), shape.release()));
}

PLAIT_EXPORT(layer_kernels) {
  const auto layer = in.get<Layer>("layer");
  const auto pool = in.get<std::optional<Pool>>("pool");
  const auto name = in.get<std::optional<std::string_view>>("target");
  const bool compiles = in.get<bool>("compile");
  const std::optional<Target> target = name ? std::optional(Target::named(*name)) : std::nullopt;
  return to_python(without_gil(
      [&] { return compiles ? precompile(layer, pool, target) : kernels(layer, pool, target); }));
}

}  // namespace plait::binding
