#include "core/tuning_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>

namespace nullskip {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFileName = "tuning-v1.tsv";  // so that releases with different formats can share a folder
constexpr off_t kMostBytes = off_t{16} << 20;       // more than a full table takes
constexpr std::chrono::seconds kLongestWait{3};

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never call setenv
  return value == nullptr ? "" : value;
}

// Opening does not block, as it would on a FIFO. If it failed, so does every use.
class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

// Writers take turns where they can. One that goes on without the lock may lose another's record, but damages nothing.
class Lock {
 public:
  explicit Lock(const fs::path& path) : file_(path, O_RDWR | O_CREAT | O_NOFOLLOW) {
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    while (flock(file_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  ~Lock() { flock(file_.number(), LOCK_UN); }  // closing would not do, if a forked child has the descriptor too
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  Descriptor file_;
};

struct Contents {
  TuningTable table;
  bool replaceable = false;
};

Contents read_contents(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  if (file.number() < 0) return {.replaceable = errno == ENOENT};
  struct stat status {};
  if (fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  std::string text(static_cast<std::size_t>(std::min(status.st_size, kMostBytes)), '\0');
  if (read(file.number(), text.data(), text.size()) != std::ssize(text)) return {};
  std::optional<TuningTable> table = parse_tuning_table(text);
  if (!table) return {};
  return {std::move(*table), (status.st_mode & S_IWUSR) != 0};
}

// A reader sees all of the old text or all of the new.
bool replace(const fs::path& file, const std::string& text) {
  const fs::path draft = file.string() + '.' + std::to_string(getpid()) + '.' +
                         std::to_string(std::chrono::steady_clock::now().time_since_epoch().count());
  std::ofstream stream(draft, std::ios::binary);
  stream << text;
  stream.close();
  if (stream && rename(draft.c_str(), file.c_str()) == 0) return true;
  unlink(draft.c_str());
  return false;
}

}  // namespace

std::string_view cache_setting() { return environment("NULLSKIP_CACHE_DIR"); }

fs::path tuning_file() {
  if (const fs::path folder = cache_setting(); !folder.empty()) return folder / kFileName;
  if (const fs::path cache = environment("XDG_CACHE_HOME"); cache.is_absolute()) return cache / "nullskip" / kFileName;
  if (const fs::path home = environment("HOME"); !home.empty()) return home / ".cache" / "nullskip" / kFileName;
  return {};
}

TuningTable load_tuning_table(const fs::path& file) { return read_contents(file).table; }

bool save_tuning_record(const fs::path& file, const std::string& key, const TuningRecord& record) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) return false;
  const Lock lock(file.string() + ".lock");
  auto [table, replaceable] = read_contents(file);
  table.put(key, record);
  return replaceable && replace(file, to_text(table));
}

}  // namespace nullskip
