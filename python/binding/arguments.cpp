#include "arguments.h"

#include <array>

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

// Null for a type without one. The GIL guards the list, which keeps its types alive.
const dlpack::ExchangeApi* exchange_api(PyObject* type) {
  static std::vector<std::pair<PyObject*, const dlpack::ExchangeApi*>> known;
  for (const auto& [seen, api] : known) {
    if (seen == type) return api;
  }
  const Object capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (api != nullptr && api->version.major != dlpack::major_version) api = api->older;
  known.emplace_back(Py_NewRef(type), api);
  return api;
}

DType dtype_of(const char* name, const dlpack::Tensor& from) {
  static constexpr std::array<std::pair<dlpack::TypeCode, DType>, 12> known{{
      {dlpack::brain_float, DType::bfloat16},
      {dlpack::ieee_float, DType::float32},
      {dlpack::signed_integer, DType::int32},
      {dlpack::ieee_float, DType::float16},
      {dlpack::signed_integer, DType::int64},
      {dlpack::boolean, DType::boolean},
      {dlpack::unsigned_integer, DType::uint8},
      {dlpack::signed_integer, DType::int8},
      {dlpack::signed_integer, DType::int16},
      {dlpack::float8_e4m3fn, DType::float8_e4m3fn},
      {dlpack::float8_e5m2, DType::float8_e5m2},
      {dlpack::ieee_float, DType::float64},
  }};
  for (const auto& [code, dtype] : known) {
    if (from.type_code == code && from.type_bits == 8 * size_of(dtype) && from.type_lanes == 1) {
      return dtype;
    }
  }
  const char* kind = from.type_code == dlpack::unsigned_integer ? "uint" : "of bit width ";
  fail<TypeError>(name, " has dtype ", from.type_code == dlpack::complex ? "complex" : kind,
                  int{from.type_bits},
                  "; expected a common float, a signed integer, uint8 or bool");
}

Device device_of(const char* name, const dlpack::Tensor& from) {
  if (from.device_type == dlpack::cuda) return Device::cuda(from.device_index);
  if (from.device_type == dlpack::cpu || from.device_type == dlpack::cuda_pinned_host) return {};
  fail<ValueError>(name, " is on DLPack device type ", from.device_type, "; expected cpu or cuda");
}

}  // namespace

PyObject* Arguments::next() {
  if (left_.empty()) fail<TypeError>("the binding got too few arguments");
  PyObject* value = left_.front();
  left_ = left_.subspan(1);
  return value;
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
  read_only_ = read_only_ || (managed->flags & dlpack::read_only_flag) != 0;
  owners_.push_back(std::move(capsule));
  return managed->tensor;
}

void Arguments::refuse_read_only(const char* name) {
  fail<ValueError>(name, " is read-only; expected a writable array");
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
  const dlpack::ExchangeApi* api = exchange_api(type_of(value));
  dlpack::Tensor from{};
  if (api == nullptr || api->view == nullptr) {
    from = export_tensor(name, value);
  } else if (api->view(value, &from) != 0) {
    export_failed(name);
  }

  require_size(name, "rank", from.rank, 0, Tensor::max_rank);
  tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor.dtype = dtype_of(name, from);
  tensor.device = device_of(name, from);
  tensor.rank = from.rank;
  i64 dense = 1;
  for (int axis = from.rank - 1; axis >= 0; dense *= from.shape[axis--]) {
    tensor.shape[axis] = from.shape[axis];
    tensor.strides[axis] = from.strides != nullptr ? from.strides[axis] : dense;
  }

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

void Arguments::read(const char* name, bool& flag) {
  PyObject* value = next();
  if (!PyBool_Check(value)) wrong_type(name, value, "True or False");
  flag = value == Py_True;
}

void Arguments::read(const char* name, std::int64_t& integer) {
  PyObject* value = next();
  // A tensor has __index__ too, but reading it would wait for the GPU.
  const bool plain = PyLong_CheckExact(value) || exchange_api(type_of(value)) == nullptr;
  if (!plain || PyBool_Check(value)) wrong_type(name, value, "an int");
  integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "an int of 64 bits");
}

void Arguments::read(const char* name, double& number) {
  PyObject* value = next();
  // As for an int, a tensor would convert by waiting for the GPU.
  const bool plain = PyFloat_CheckExact(value) || exchange_api(type_of(value)) == nullptr;
  if (!plain || PyBool_Check(value)) wrong_type(name, value, "a number");
  number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) wrong_type(name, value, "a number");
}

void Arguments::read(const char* name, Scale& scale) {
  PyObject* value = left_.empty() ? Py_None : left_.front();
  const bool tensor =
      !PyFloat_CheckExact(value) &&
      (exchange_api(type_of(value)) != nullptr || PyObject_HasAttrString(value, "__dlpack__") != 0);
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
