// Building messages. Nothing here runs on a warm call.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace plait {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // A host's locale must not put commas into kernel source.
  (text << ... << parts);
  return text.str();
}

/// "a, b or c" when `last` is " or ".
template <class Range, class Format>
std::string join(const Range& items, Format format, std::string_view last = ", ") {
  std::string text;
  std::size_t left = std::size(items);
  for (const auto& item : items) {
    text += concat(format(item));
    if (--left > 0) text += left == 1 ? last : ", ";
  }
  return text;
}

template <class Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace plait
