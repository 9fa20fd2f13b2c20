#include "c_api/reader.h"

#include <bit>

#include "core/dlpack.h"

namespace plait::c_api {

void Reader::read(const char* name, const plait_tensor* from, Tensor& to) {
  dlpack::convert(name, std::bit_cast<dlpack::Tensor>(required(name, from)), to);
}

void Reader::read(const char* name, const plait_scale& from, Scale& to) {
  to = from.number;
  if (from.tensor != nullptr) read(name, from.tensor, to.emplace<Tensor>());
}

void Reader::read(const char* name, const plait_tensors& from, std::span<const Tensor>& to) {
  require_size(name, "count", from.count, 0, 1 << 16);
  std::vector<Tensor>& list = lists_.emplace_back(from.count);
  for (i64 i = 0; i < from.count; ++i) read(name, &required(name, from.items) + i, list[i]);
  to = list;
}

void Reader::read(const char* name, const plait_layers& from, std::span<const Layer>& to) {
  require_size(name, "count", from.count, 0, 1 << 16);
  for (i64 i = 0; i < from.count; ++i)
    layers_.push_back(required(name, (&required(name, from.items))[i]));
  to = layers_;
}

}  // namespace plait::c_api
