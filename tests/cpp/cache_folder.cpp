#include "cache_folder.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace nullskip::test {
namespace {

constexpr const char* kVariable = "NULLSKIP_CACHE_DIR";

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile
void set(const char* name, const char* value) { value == nullptr ? unsetenv(name) : setenv(name, value, 1); }

std::optional<std::string> get(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}
// NOLINTEND(concurrency-mt-unsafe)

[[gnu::constructor]] void hide_the_users_cache() { set(kVariable, "/dev/null"); }

std::string new_folder() {
  std::string name = testing::TempDir() + "nullskip-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  return name;
}

}  // namespace

Variable::Variable(const char* name, const char* value) : name_(name), previous_(get(name)) { set(name, value); }

Variable::~Variable() { set(name_, previous_ ? previous_->c_str() : nullptr); }

CacheFolder::CacheFolder() : path_(new_folder()), variable_(kVariable, path_.c_str()) {}

CacheFolder::~CacheFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace nullskip::test
