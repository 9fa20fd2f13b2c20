#include "runtime/disk_cache.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <random>

#include "core/text.h"
#include "plait/error.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view format_line = "plait kernel 1\n";
constexpr std::string_view extension = ".kernel";

std::string hash_text(std::string_view bytes) {
  return concat(std::hex, std::hash<std::string_view>{}(bytes));
}

std::string encode(const std::string& key, std::string_view cubin) {
  const std::string body = concat(key, '\0', cubin);
  return concat(format_line, hash_text(body), '\n', body);
}

std::optional<std::string> decode(const std::string& key, const std::string& bytes) {
  std::string cubin = bytes.substr(bytes.find('\0') + 1);
  return encode(key, cubin) == bytes ? std::optional(std::move(cubin)) : std::nullopt;
}

}  // namespace

std::optional<fs::path> DiskCache::default_folder() {
  for (const auto& [variable, below] : {std::pair{"PLAIT_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "/plait"},
                                        {"HOME", "/.cache/plait"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return concat(value, below);
  }
  return std::nullopt;
}

std::vector<DiskCache::Entry> DiskCache::read(const std::string& key) const {
  std::vector<Entry> entries;
  if (!folder_) return entries;
  std::error_code error;
  for (fs::directory_iterator file(*folder_ / hash_text(key), error), end; !error && file != end;
       file.increment(error)) {
    if (file->path().extension() != extension) continue;
    const std::ifstream stream(file->path(), std::ios::binary);
    if (auto cubin = decode(key, concat(stream.rdbuf()))) {
      entries.push_back({file->path().stem(), std::move(*cubin)});
    }
  }
  return entries;
}

void DiskCache::write(const std::string& key, const Entry& entry) const {
  if (!folder_) fail<RuntimeError>("there is no kernel cache: set PLAIT_CACHE_DIR or HOME");
  const fs::path folder = *folder_ / hash_text(key);
  // Random, because processes in different containers can share both a folder and a process id.
  std::random_device random;
  const fs::path draft = folder / concat(std::hex, random(), random(), ".partial");

  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) {
    std::ofstream stream(draft, std::ios::binary);
    stream << encode(key, entry.cubin);
    stream.close();
    if (!stream) error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  if (!error) fs::rename(draft, folder / concat(entry.compiler_version, extension), error);
  if (error) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    fail<RuntimeError>("cannot write the kernel cache ", *folder_, ": ", error.message(),
                       "; set PLAIT_CACHE_DIR to a writable folder");
  }
}

}  // namespace plait
