#include "c_api/entry.h"

#include <bit>
#include <cstdio>

#include "core/dlpack.h"

namespace plait::c_api {
namespace {

// Not a string, since keeping a message must not throw.
thread_local std::array<char, 4096> last_error;

plait_status keep(plait_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace

plait_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    return keep(PLAIT_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return keep(PLAIT_TYPE_ERROR, error.what());
  } catch (const std::exception& error) {
    return keep(PLAIT_RUNTIME_ERROR, error.what());
  }
}

void require_struct_size(const char* name, u64 size, u64 known) {
  if (size > known) {
    fail<ValueError>(
        name, " has struct_size ", size, "; expected at most ", known,
        ". Either it was not set, or the header is newer than this library, " PLAIT_VERSION);
  }
  if (size == 0 || size % 8 != 0)
    fail<ValueError>(name, " has struct_size ", size, "; expected its sizeof, as PLAIT_INIT sets");
}

std::optional<Target> target_named(const char* name) {
  return name == nullptr ? std::nullopt : std::optional(Target::named(name));
}

void give_plan(const Plan& from, plait_plan* to) {
  require_struct_size("plan", required("plan", to).struct_size, sizeof(plait_plan));
  thread_local std::array<std::string, 4> texts;
  texts = {from.algorithm, from.kernel, "", to_string(from)};
  for (const std::string& note : from.notes) texts[2] += note + '\n';
  const plait_plan full{to->struct_size,  texts[0].c_str(), texts[1].c_str(),
                        texts[2].c_str(), texts[3].c_str(), from.workspace_bytes};
  std::memcpy(to, &full, full.struct_size);
}

void give_count(const std::vector<std::string>& names, std::int64_t* count) {
  if (count != nullptr) *count = std::ssize(names);
}

extern "C" {

const char* plait_last_error() { return last_error.data(); }
const char* plait_version() { return PLAIT_VERSION; }
int plait_c_api_version() { return PLAIT_C_API_VERSION; }

plait_status plait_set_batch_invariant(plait_flag on) {
  return guarded([&] { set_batch_invariant(on != 0); });
}

plait_status plait_is_batch_invariant(plait_flag* on) {
  return guarded([&] { required("on", on) = is_batch_invariant() ? 1 : 0; });
}

plait_status plait_log_shape(const char* recurrence, int64_t heads, int64_t head_dim,
                             int64_t dstate, int64_t groups, int64_t element_bytes, int64_t length,
                             int64_t* shape) {
  return guarded([&] {
    const auto sizes = log_shape({&required("recurrence", recurrence), heads, head_dim, dstate,
                                  groups, element_bytes, length});
    std::copy(sizes.begin(), sizes.end(), &required("shape", shape));
  });
}

void plait_free_layer(plait_layer* layer) { delete layer; }
void plait_free_pool(plait_pool* pool) { delete pool; }

plait_status plait_slot_bytes(const plait_pool* pool, int64_t* bytes) {
  return guarded([&] { required("bytes", bytes) = slot_bytes(required("pool", pool)); });
}

plait_status plait_pool_tensor(const plait_pool* pool, const char* list, int64_t layer,
                               plait_tensor* tensor, int64_t* axes) {
  return guarded([&] {
    const auto found = pool_tensor(required("pool", pool), &required("list", list), layer);
    required("tensor", tensor) = std::bit_cast<plait_tensor>(
        found ? dlpack::describe(*found, &required("axes", axes)) : dlpack::Tensor{});
  });
}

plait_status plait_layer_precompile(const plait_layer* layer, const plait_pool* pool,
                                    const char* target, int64_t* kernels) {
  return guarded([&] {
    const std::optional<Pool> with = pool == nullptr ? std::nullopt : std::optional<Pool>(*pool);
    give_count(precompile(required("layer", layer), with, target_named(target)), kernels);
  });
}

}  // extern "C"
}  // namespace plait::c_api
