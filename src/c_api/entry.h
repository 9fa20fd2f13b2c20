// What every function of the C API does around its C++ one: structs of any age in, a status out.
#pragma once

#include <cstring>

#include "c_api/reader.h"
#include "plait/plait.h"

namespace plait::c_api {

/// Call it in a handler. It keeps the exception's message for `plait_last_error`.
plait_status status_of_exception() noexcept;

template <class Work>
plait_status guarded(const Work& work) noexcept {
  try {
    work();
    return PLAIT_OK;
  } catch (...) {
    return status_of_exception();
  }
}

/// A caller's struct may be an older, shorter one, but not one that this library does not know.
void require_struct_size(const char* name, u64 size, u64 known);

template <class C>
C with_defaults(void (*set_defaults)(C&)) {
  C args{};
  set_defaults(args);
  return args;
}

template <class C>
plait_status initialise(C* args, std::size_t size, void (*set_defaults)(C&)) {
  return guarded([&] {
    require_struct_size("args", size, sizeof(C));
    C full = with_defaults(set_defaults);
    full.struct_size = size;
    std::memcpy(&required("args", args), &full, size);
  });
}

/// Calls `use` with the C++ struct. Members that the caller's struct lacks have their defaults.
template <class C, class Args, class Use>
plait_status with_args(const C* given, void (*set_defaults)(C&),
                       void (*read)(Reader&, const C&, Args&), const Use& use) {
  return guarded([&] {
    require_struct_size("args", required("args", given).struct_size, sizeof(C));
    C full = with_defaults(set_defaults);
    std::memcpy(&full, given, given->struct_size);
    Reader reader;
    Args args{};
    read(reader, full, args);
    use(args);
  });
}

template <class Made, class Handle>
void give_handle(const Made& made, Handle** handle) {
  Handle*& place = required("the result", handle);
  place = new Handle{made};
}

std::optional<Target> target_named(const char* name);
void give_plan(const Plan& from, plait_plan* to);
void give_count(const std::vector<std::string>& names, std::int64_t* count);

}  // namespace plait::c_api

// These follow the overloads of `set_defaults` and `read` for the struct.
#define PLAIT_C_INIT(op)                                                                   \
  extern "C" plait_status plait_##op##_init(plait_##op##_args* args, size_t struct_size) { \
    return initialise<plait_##op##_args>(args, struct_size, set_defaults);                 \
  }

#define PLAIT_C_CALL(op, Args, statement)                             \
  return with_args<plait_##op##_args, Args>(args, set_defaults, read, \
                                            [&](const Args& converted) { statement; })

#define PLAIT_C_CONSTRUCTOR(op, Args, Handle)                                                  \
  PLAIT_C_INIT(op)                                                                             \
  extern "C" plait_status plait_make_##op(                                                     \
      const plait_##op##_args* args, Handle** made) { /* NOLINT(bugprone-macro-parentheses) */ \
    PLAIT_C_CALL(op, Args, give_handle(make_##op(converted), made));                           \
  }

#define PLAIT_C_OPERATION(op, Args)                                                               \
  PLAIT_C_INIT(op)                                                                                \
  extern "C" plait_status plait_##op(const plait_##op##_args* args, void* stream) {               \
    PLAIT_C_CALL(op, Args, plait::op(converted, static_cast<Stream>(stream)));                    \
  }                                                                                               \
  extern "C" plait_status plait_##op##_explain(const plait_##op##_args* args, const char* target, \
                                               plait_plan* plan) {                                \
    PLAIT_C_CALL(op, Args, give_plan(explain(converted, target_named(target)), plan));            \
  }                                                                                               \
  extern "C" plait_status plait_##op##_precompile(const plait_##op##_args* args,                  \
                                                  const char* target, int64_t* kernels) {         \
    PLAIT_C_CALL(op, Args, give_count(precompile(converted, target_named(target)), kernels));     \
  }
