// The tuning table on disk, which processes share. No state of the file or its folder is an error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/tuning_table.h"

namespace nullskip {

// NULLSKIP_CACHE_DIR as it is now, which may be empty.
std::string_view cache_setting();

// Empty if the environment names no place for it.
std::filesystem::path tuning_file();

TuningTable load_tuning_table(const std::filesystem::path& file);

// Adds a record to those that the file holds now, and tells whether it could. It replaces a damaged file, but leaves
// alone what is of a later format, read-only, unreadable or no regular file.
bool save_tuning_record(const std::filesystem::path& file, const std::string& key, const TuningRecord& record);

}  // namespace nullskip
