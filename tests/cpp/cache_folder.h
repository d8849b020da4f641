// Keeps the tests away from the user's tuning table. Outside a CacheFolder they find none, and can save none.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace nullskip::test {

// Sets an environment variable for a scope. A null value unsets it.
class Variable {
 public:
  Variable(const char* name, const char* value);
  ~Variable();
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

// A new, empty folder that NULLSKIP_CACHE_DIR names for a scope.
class CacheFolder {
 public:
  CacheFolder();
  ~CacheFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  Variable variable_;
};

}  // namespace nullskip::test
