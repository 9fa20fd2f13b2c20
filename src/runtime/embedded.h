// The headers that kernels include, embedded by cmake/embed.cmake.
#pragma once

#include <span>

namespace plait::embedded {

extern const std::span<const char* const> names;
extern const std::span<const char* const> texts;
extern const char* const sha256;

}  // namespace plait::embedded
