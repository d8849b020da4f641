#include "cpu/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/utsname.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

#include "core/message.h"

namespace nullskip::cpu {
namespace {

#ifdef __x86_64__

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Leaf(unsigned number) { __get_cpuid(number, &eax, &ebx, &ecx, &edx); }
};

Level detect_level() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2") && (Leaf(1).ecx & bit_F16C) != 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  return !avx2 ? Level::portable : avx512 ? Level::avx512 : Level::avx2;
}

std::string detect_name() {
  const Leaf brand[] = {Leaf(0x80000002), Leaf(0x80000003), Leaf(0x80000004)};
  char text[sizeof(brand) + 1] = {};
  std::memcpy(text, brand, sizeof(brand));
  std::string name = text + std::strspn(text, " ");
  name.erase(name.find_last_not_of(' ') + 1);
  return name.empty() ? "x86_64" : name;
}

#else

Level detect_level() { return Level::portable; }

std::string detect_name() {
  utsname system{};
  return uname(&system) == 0 ? system.machine : "unknown";
}

#endif

Level own_level() {
  static const Level found = detect_level();
  return found;
}

Level cap() {
  const char* text = std::getenv("NULLSKIP_CPU_CAPABILITY");  // NOLINT(concurrency-mt-unsafe): we never call setenv
  if (text == nullptr || *text == '\0') return Level::avx512;
  for (const Level each : {Level::portable, Level::avx2, Level::avx512}) {
    if (std::strcmp(text, name(each)) == 0) return each;
  }
  fail(Status::invalid_value, "cpu", "NULLSKIP_CPU_CAPABILITY is '", text, "', but must be portable, avx2 or avx512");
}

}  // namespace

Level level() {
  static const Level allowed = std::min(own_level(), cap());
  return allowed;
}

const char* name(Level level) { return level == Level::avx512 ? "avx512" : level == Level::avx2 ? "avx2" : "portable"; }

const char* refusal(Level needed) {
  if (needed <= level()) return nullptr;
  if (needed <= own_level()) return "NULLSKIP_CPU_CAPABILITY is lower";
  return needed == Level::avx2 ? "this CPU lacks AVX2, FMA, F16C or BMI2" : "this CPU lacks AVX-512 with VNNI";
}

const char* processor_name() {
  static const std::string name = detect_name();
  return name.c_str();
}

}  // namespace nullskip::cpu
