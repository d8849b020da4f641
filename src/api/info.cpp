#include "nullskip/info.h"

#include "api/kernel_table.h"
#include "core/message.h"
#include "cpu/backend.h"
#include "cpu/processor.h"
#include "cuda/backend.h"

namespace nullskip {

KernelTable kernel_table() {
  static const std::vector<const Kernel*> table = [] {
    std::vector<const Kernel*> rows;
    for (const KernelTable backend : {cpu::kernels(), cuda::kernels()}) {
      rows.insert(rows.end(), backend.begin(), backend.end());
    }
    return rows;
  }();
  return table;
}

Dispatcher& main_dispatcher() {
  // Never destroyed, since other threads may still be calling at exit.
  static auto* const dispatcher = new Dispatcher(kernel_table(), [](Device device) {
    return device.kind == DeviceKind::cuda ? cuda::hardware_name(device.index) : cpu::processor_name();
  });
  return *dispatcher;
}

const char* version() { return NULLSKIP_VERSION; }

std::vector<KernelInfo> kernels() {
  std::vector<KernelInfo> rows;
  for (const Kernel* kernel : kernel_table()) rows.push_back({kernel->name, kernel->pattern, kernel->device});
  return rows;
}

BackendInfo backend(DeviceKind kind) {
  switch (kind) {
    case DeviceKind::cpu: return cpu::describe();
    case DeviceKind::cuda: return cuda::describe();
  }
  fail(Status::invalid_value, "backend", Device{kind});
}

}  // namespace nullskip
