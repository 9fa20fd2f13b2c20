// Cubins on disk, shared by any number of processes without locks.
//
// An entry is <folder>/<hash of the key>/<compiler version>.kernel and holds
//
//   plait kernel 1\n <checksum of the rest>\n <the key>\0 <the cubin>
//
// It appears whole or not at all, by rename. One that is damaged or belongs to another key is
// ignored, and replaced by the next compile.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace plait {

class DiskCache {
 public:
  struct Entry {
    std::string compiler_version;
    std::string cubin;
  };

  /// PLAIT_CACHE_DIR, else $XDG_CACHE_HOME/plait, else ~/.cache/plait, else none.
  static std::optional<std::filesystem::path> default_folder();

  explicit DiskCache(std::optional<std::filesystem::path> folder = default_folder())
      : folder_(std::move(folder)) {}

  /// Every sound entry for `key`, whatever compiled it.
  [[nodiscard]] std::vector<Entry> read(const std::string& key) const;

  /// Throws a RuntimeError if the folder cannot be written.
  void write(const std::string& key, const Entry& entry) const;

 private:
  std::optional<std::filesystem::path> folder_;
};

}  // namespace plait
