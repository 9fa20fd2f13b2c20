// Python and PyTorch's operators know a layer or a pool by a number, which is never used again. So
// a compiled graph that outlives one raises, and reads no freed memory.
#pragma once

#include "objects.h"

#include <variant>

#include "plait/handles.h"

namespace plait::binding {

using Handle = std::variant<Layer, Pool>;

/// Returns its number.
Object new_handle(Handle handle);

/// Of a number, or of an object whose `_handle` is one. Null if it is neither. Throws for one that
/// has been freed.
const Handle* find_handle(const char* name, PyObject* value);

}  // namespace plait::binding
