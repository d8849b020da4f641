#include "core/tuning_file.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "cache_folder.h"

namespace nullskip::test {
namespace {

namespace fs = std::filesystem;

TuningRecord record(int stages = 3) { return {1.25, {{"first", {stages, 2}, 8.5}, {"second", {}, 1200}}}; }

class TuningFile : public testing::Test {
 protected:
  void write(const std::string& text) const { std::ofstream(file_, std::ios::binary) << text; }

  [[nodiscard]] std::string text() const { return (std::ostringstream() << std::ifstream(file_).rdbuf()).str(); }
  [[nodiscard]] std::size_t records() const { return load_tuning_table(file_).items().size(); }
  [[nodiscard]] bool save(const std::string& key) const { return save_tuning_record(file_, key, record()); }

  CacheFolder folder_;
  fs::path file_ = tuning_file();
};

TEST(Lru, ForgetsWhatWasUsedLeastRecently) {
  Lru<int, int, 2> lru;
  lru.put(1, 10);
  lru.put(2, 20);
  EXPECT_EQ(*lru.find(1), 10);
  lru.put(3, 30);
  EXPECT_EQ(lru.find(2), nullptr);
  lru.put(1, 11);
  EXPECT_EQ(lru.items(), (std::list<std::pair<int, int>>{{3, 30}, {1, 11}}));
}

TEST_F(TuningFile, HasTheDocumentedFormat) {
  ASSERT_TRUE(save("a key"));
  EXPECT_EQ(file_, folder_.path() / "tuning-v1.tsv");
  EXPECT_EQ(text(), "nullskip-tuning 1\na key\t1.25\tfirst 3 2 8.5\tsecond 0 0 1200\n");
  ASSERT_TRUE(save_tuning_record(file_, "a key", record(5)));
  EXPECT_EQ(load_tuning_table(file_).items(), (TuningTable::Items{{"a key", record(5)}}));
}

TEST_F(TuningFile, LiesInTheUsersCache) {
  const auto file_with = [](const char* cache, const char* home) {
    const Variable variables[] = {{"NULLSKIP_CACHE_DIR", ""}, {"XDG_CACHE_HOME", cache}, {"HOME", home}};
    return tuning_file();
  };
  EXPECT_EQ(file_with("/c", "/h"), "/c/nullskip/tuning-v1.tsv");
  EXPECT_EQ(file_with("relative", "/h"), "/h/.cache/nullskip/tuning-v1.tsv");
  EXPECT_EQ(file_with(nullptr, nullptr), "");
  EXPECT_FALSE(save_tuning_record({}, "key", record()));
}

TEST_F(TuningFile, KeepsOnlyWholeLinesWhereverItIsCut) {
  ASSERT_TRUE(save("one") && save("two"));
  const std::string whole = text();
  for (std::size_t size = 0; size < whole.size(); ++size) {
    write(whole.substr(0, size));
    EXPECT_EQ(records(), size > whole.find("\ntwo") ? 1 : 0) << size;
  }
}

TEST_F(TuningFile, SkipsDamagedLines) {
  for (const std::string line :
       {"", "key", "key\t1", "key\tnan\tk 0 0 1", "key\t1\tk -1 0 1", "key\t1\tk 0 0", "key\t1\tk 0 99999999999 1",
        "key\t1\tk 0 0 inf", "key\t1\tk 0 0 1 2", "\xff\xfe\t\t"}) {
    write("nullskip-tuning 1\n" + line + "\nsound\t1\tk 0 0 1\n");
    EXPECT_EQ(records(), 1) << line;
  }
}

TEST_F(TuningFile, IsReplacedIfItIsNoTable) {
  for (const std::string& other : {std::string(), std::string(5000, '\0'), std::string("{}\nkey\t1\tk 0 0 1\n")}) {
    write(other);
    EXPECT_EQ(records(), 0);
    EXPECT_TRUE(save("key"));
    EXPECT_EQ(records(), 1);
  }
}

TEST_F(TuningFile, IsLeftAloneIfItIsOfALaterFormat) {
  const std::string later = "nullskip-tuning 2\nkey\t1\tk 0 0 1\n";
  write(later);
  EXPECT_EQ(records(), 0);
  EXPECT_FALSE(save("key"));
  EXPECT_EQ(text(), later);
}

TEST_F(TuningFile, IsLeftAloneIfItIsReadOnlyOrUnreadable) {
  ASSERT_TRUE(save("one"));
  for (const fs::perms allowed : {fs::perms::none, fs::perms::owner_read}) {
    fs::permissions(file_, allowed);
    EXPECT_FALSE(save("two"));
  }
  EXPECT_EQ(records(), 1);
}

TEST_F(TuningFile, IsLeftAloneIfItIsAFolderOrAFifo) {
  fs::create_directory(file_);
  EXPECT_EQ(records(), 0);
  EXPECT_FALSE(save("key"));
  fs::remove(file_);
  ASSERT_EQ(mkfifo(file_.c_str(), 0600), 0);
  EXPECT_EQ(records(), 0);
  EXPECT_FALSE(save("key"));
  EXPECT_TRUE(fs::is_fifo(file_));
}

TEST_F(TuningFile, IsSavedEvenWithoutALock) {
  fs::create_directory(file_.string() + ".lock");
  EXPECT_TRUE(save("key"));
  EXPECT_EQ(records(), 1);
}

TEST_F(TuningFile, DropsTheOldestRecordsWhenItIsFull) {
  TuningTable full;
  for (std::size_t i = 0; i < kMostTuningRecords; ++i) full.put(std::to_string(i), record());
  write(to_text(full));
  ASSERT_TRUE(save("new"));
  const TuningTable table = load_tuning_table(file_);
  EXPECT_EQ(table.items().size(), kMostTuningRecords);
  EXPECT_EQ(table.items().front().first, "1");
  EXPECT_EQ(table.items().back().first, "new");
}

TEST_F(TuningFile, LosesNothingToFourProcessesAtOnce) {
  constexpr int kEach = 25;
  std::vector<pid_t> children;
  for (int process = 0; process < 4; ++process) {
    if (children.emplace_back(fork()) != 0) continue;
    for (int i = 0; i < kEach; ++i) {
      if (!save(std::to_string(process * kEach + i))) _exit(1);
    }
    _exit(0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(records(), 4 * kEach);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 2);  // with the lock, but no draft
}

}  // namespace
}  // namespace nullskip::test
