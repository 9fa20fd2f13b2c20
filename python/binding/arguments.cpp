#include "arguments.h"

#include "core/checks.h"

namespace plait::binding {
namespace {

std::string text_of(PyObject* object) {
  const Object text = own(PyObject_Str(object));
  const char* bytes = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (bytes == nullptr) throw PythonError{};
  return bytes;
}

PyObject* type_of(PyObject* value) { return reinterpret_cast<PyObject*>(Py_TYPE(value)); }

[[noreturn]] void wrong_type(const char* name, PyObject* value, const char* expected) {
  PyErr_Clear();
  const Object type_name = own(PyObject_GetAttrString(type_of(value), "__name__"));
  fail<TypeError>(name, " is ", text_of(value == Py_None ? value : type_name.get()), "; expected ",
                  expected);
}

// Puts the argument's name before the first line of the framework's exception.
[[noreturn]] void export_failed(const char* name) {
  PyObject* kind = nullptr;
  PyObject* error = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&kind, &error, &traceback);
  Py_XDECREF(kind);
  Py_XDECREF(traceback);
  const std::string reason = text_of(Object(error).get());
  fail<TypeError>(name,
                  " cannot be exported through DLPack: ", reason.substr(0, reason.find('\n')));
}

template <class T>
const T& handle_of(const char* name, PyObject* value, const char* expected) {
  const T* found = std::get_if<T>(find_handle(name, value));
  if (found == nullptr) wrong_type(name, value, expected);
  return *found;
}

// What is known of a type of argument. Each member is null if the type lacks it.
struct TensorType {
  PyObject* type;
  const dlpack::ExchangeApi* api;
  PyObject *is_neg, *storage_offset;  // PyTorch's.
  PyCFunction is_neg_in_c;            // Unless a subclass has its own in Python.
};

// The C function behind a method that takes no arguments, or null.
PyCFunction function_behind(PyObject* method, PyObject* value) {
  const Object bound(method == nullptr ? nullptr
                                       : PyObject_CallMethod(method, "__get__", "(O)", value));
  PyErr_Clear();
  const bool is_direct = bound && PyCFunction_Check(bound.get()) &&
                         PyCFunction_GetSelf(bound.get()) == value &&
                         PyCFunction_GetFlags(bound.get()) == METH_NOARGS;
  return is_direct ? PyCFunction_GetFunction(bound.get()) : nullptr;
}

// The GIL guards the list, which keeps what it holds alive.
TensorType tensor_type(PyObject* value) {
  static std::vector<TensorType> known;
  PyObject* type = type_of(value);
  for (const TensorType& seen : known) {
    if (seen.type == type) return seen;
  }
  const auto attribute = [&](const char* name) {
    PyObject* found = PyObject_GetAttrString(type, name);
    PyErr_Clear();
    return found;
  };
  const Object capsule(attribute("__dlpack_c_exchange_api__"));
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (api != nullptr && api->version.major != dlpack::major_version) api = api->older;
  PyObject* is_neg = attribute("is_neg");
  return known.emplace_back(TensorType{Py_NewRef(type), api, is_neg, attribute("storage_offset"),
                                       function_behind(is_neg, value)});
}

// PyTorch exports two kinds of tensor whose values are not where DLPack says.
void require_values_in_memory(const char* name, const TensorType& type, PyObject* value,
                              const Tensor& tensor) {
  const auto ask = [&](PyObject* method) {
    return own(PyObject_CallFunctionObjArgs(method, value, nullptr));
  };
  const auto is_neg = [&] {
    return type.is_neg_in_c != nullptr ? own(type.is_neg_in_c(value, nullptr)) : ask(type.is_neg);
  };
  if (type.is_neg != nullptr && is_neg().get() == Py_True) {
    fail<ValueError>(name, " is negated lazily, so its memory holds the other sign; expected ",
                     name, ".resolve_neg()");
  }
  // With no storage, the address is the view's offset alone. Few real addresses are so low.
  const auto address = reinterpret_cast<i64>(tensor.data);
  if (type.storage_offset != nullptr && address != 0 && address < i64{1} << 42 &&
      address == PyLong_AsLong(ask(type.storage_offset).get()) * size_of(tensor.dtype) &&
      !is_empty(tensor)) {
    fail<ValueError>(name, " is a view of storage that is freed or fake; expected one with memory");
  }
}

}  // namespace

void Arguments::wrong_count() const {
  fail<TypeError>("the binding got too ", left_.empty() ? "few" : "many", " arguments");
}

dlpack::Tensor Arguments::export_tensor(const char* name, PyObject* value) {
  const Object method(PyObject_GetAttrString(value, "__dlpack__"));
  if (!method) wrong_type(name, value, "a tensor");
  // Only the versioned form can carry a read-only array, such as NumPy's `broadcast_to` makes.
  const Object options = own(Py_BuildValue("{s(ii)}", "max_version", dlpack::major_version, 0));
  Object capsule(PyObject_Call(method.get(), own(PyTuple_New(0)).get(), options.get()));
  const auto* managed = static_cast<const dlpack::ManagedTensor*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dltensor_versioned") : nullptr);
  if (managed == nullptr) export_failed(name);
  if (managed->version.major != dlpack::major_version) {
    fail<TypeError>(name, " is exported as DLPack ", managed->version.major, '.',
                    managed->version.minor, "; expected major version ", dlpack::major_version);
  }
  if (writing_ && (managed->flags & dlpack::read_only_flag) != 0)
    fail<ValueError>(name, " is read-only; expected a writable array");
  if (writing_ && (managed->flags & dlpack::copied_flag) != 0)
    fail<ValueError>(name,
                     " is exported as a copy, so writes would be lost; expected its own memory");
  owners_.push_back(std::move(capsule));
  return managed->tensor;
}

void Arguments::read(const char* name, Tensor& tensor) { read_tensor(name, next(), tensor); }

void Arguments::read(const char* name, std::span<const Tensor>& tensors) {
  PyObject* value = next();
  if (!PyTuple_Check(value) && !PyList_Check(value)) wrong_type(name, value, "a list of tensors");
  PyObject* items = owners_.emplace_back(own(PySequence_Tuple(value))).get();
  std::vector<Tensor>& list = lists_.emplace_back(PyTuple_Size(items));
  for (Tensor& tensor : list)
    read_tensor(name, PyTuple_GetItem(items, &tensor - list.data()), tensor);
  tensors = list;
}

void Arguments::read_tensor(const char* name, PyObject* value, Tensor& tensor) {
  const TensorType type = tensor_type(value);
  const dlpack::ExchangeApi* api = type.api;
  dlpack::Tensor from{};
  if (api == nullptr || api->view == nullptr) {
    from = export_tensor(name, value);
  } else if (api->view(value, &from) != 0) {
    export_failed(name);
  }
  dlpack::convert(name, from, tensor);
  require_values_in_memory(name, type, value, tensor);

  if (tensor.device.kind == Device::Kind::cuda && gpu_framework_ == nullptr) {
    if (api == nullptr) {
      wrong_type(name, value,
                 "a GPU tensor whose framework tells its current stream through DLPack's exchange "
                 "API, as PyTorch 2.10 and later do");
    }
    gpu_framework_ = api;
    gpu_ = tensor.device.index;
  }
}

void Arguments::read(const char* name, Layer& layer) {
  layer = handle_of<Layer>(name, next(), "a plait.Layer");
}

void Arguments::read(const char* name, Pool& pool) {
  pool = handle_of<Pool>(name, next(), "a plait.Pool");
}

void Arguments::read(const char* name, std::span<const Layer>& layers) {
  PyObject* value = next();
  if (!PyTuple_Check(value) && !PyList_Check(value)) wrong_type(name, value, "a list of layers");
  const Object items = own(PySequence_Tuple(value));
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
    layers_.push_back(handle_of<Layer>(concat(name, '[', i, ']').c_str(),
                                       PyTuple_GetItem(items.get(), i), "a plait.Layer"));
  layers = layers_;
}

void Arguments::read(const char* name, bool& flag) {
  PyObject* value = next();
  if (!PyBool_Check(value)) wrong_type(name, value, "True or False");
  flag = value == Py_True;
}

void Arguments::read(const char* name, std::int64_t& integer) {
  PyObject* value = next();
  // A tensor has __index__ too, but reading it would wait for the GPU.
  const bool plain = PyLong_CheckExact(value) || tensor_type(value).api == nullptr;
  if (!plain || PyBool_Check(value)) wrong_type(name, value, "an int");
  integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "an int of 64 bits");
}

void Arguments::read(const char* name, double& number) {
  PyObject* value = next();
  // As for an int, a tensor would convert by waiting for the GPU.
  const bool plain = PyFloat_CheckExact(value) || tensor_type(value).api == nullptr;
  if (!plain || PyBool_Check(value)) wrong_type(name, value, "a number");
  number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "a number");
}

void Arguments::read(const char* name, Scale& scale) {
  PyObject* value = left_.empty() ? Py_None : left_.front();
  const bool tensor =
      !PyFloat_CheckExact(value) &&
      (tensor_type(value).api != nullptr || PyObject_HasAttrString(value, "__dlpack__") != 0);
  tensor ? read(name, scale.emplace<Tensor>()) : read(name, scale.emplace<double>());
}

void Arguments::read(const char* name, std::string_view& text) {
  PyObject* value = next();
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(value, &size);
  if (bytes == nullptr) wrong_type(name, value, "a str");
  text = {bytes, static_cast<std::size_t>(size)};
}

void Arguments::read(const char* name, std::pair<double, double>& pair) {
  PyObject* value = next();
  const Object items(PyTuple_Check(value) || PyList_Check(value) ? PySequence_Tuple(value)
                                                                 : nullptr);
  if (!items || PyArg_ParseTuple(items.get(), "dd", &pair.first, &pair.second) == 0) {
    wrong_type(name, value, "two numbers, (low, high)");
  }
}

Stream Arguments::stream() const {
  void* stream = nullptr;
  if (gpu_framework_ != nullptr &&
      gpu_framework_->current_stream(dlpack::cuda, gpu_, &stream) != 0) {
    throw PythonError{};
  }
  return static_cast<Stream>(stream);
}

}  // namespace plait::binding
