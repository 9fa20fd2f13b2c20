// What plait throws. An argument error is thrown before any buffer is touched.
#pragma once

#include <stdexcept>

namespace plait {

/// An argument has a wrong shape, stride, device or value.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has a wrong element type.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The machine lacks something the call needs, or the driver or compiler failed.
struct RuntimeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace plait
