// Names the class of problems that share one result of tuning.
#pragma once

#include <string>
#include <string_view>

#include "core/kernel.h"

namespace nullskip {

// One line without tabs, such as "<hardware>; 2:4; float16 weight; float16 x; 4096x11008; 9-16 tokens".
std::string tuning_key(std::string_view hardware, const Problem& problem);

}  // namespace nullskip
