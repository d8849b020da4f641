// Finds the GPUs, and wraps the runtime calls that the API layer needs.
#include "cuda/device.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "core/message.h"
#include "cuda/backend.h"
#include "cuda/driver.h"

namespace nullskip::cuda {
namespace {

constexpr int kOldestCapability = 80;

struct Machine {
  std::vector<DeviceInfo> devices;
  std::vector<std::string> hardware_names;
  std::string version;
  std::string detail;  // the devices, or why there are none
  bool usable = false;
};

std::string dotted(int major, int minor) { return std::to_string(major) + "." + std::to_string(minor); }
std::string cuda_version(int version) { return dotted(version / 1000, version % 1000 / 10); }

// NULLSKIP_CUDA_CAPABILITY has a GPU pass for an older one, so that one card can test the others' kernels and limits.
DeviceInfo capped(DeviceInfo device) {
  const char* text = std::getenv("NULLSKIP_CUDA_CAPABILITY");  // NOLINT(concurrency-mt-unsafe): we never call setenv
  if (text == nullptr || *text == '\0') return device;
  const std::string_view cap(text);
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  if (cap.size() != 3 || !is_digit(cap[0]) || cap[1] != '.' || !is_digit(cap[2])) {
    fail(Status::invalid_value, "cuda", "NULLSKIP_CUDA_CAPABILITY is '", cap, "', but must be like 8.6");
  }
  const int capability = (cap[0] - '0') * 10 + (cap[2] - '0');
  if (capability >= device.capability) return device;
  const int shared_bytes = (capability == 80 || capability == 87 ? 163 : 99) * 1024;
  return {std::min(capability, 89), device.multiprocessors, std::min(device.shared_bytes, shared_bytes)};
}

// Creates no context, so it costs no GPU memory.
Machine survey() {
  Machine machine{.version = "runtime " + cuda_version(CUDART_VERSION)};
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    machine.detail = "no NVIDIA driver is installed";
    return machine;
  }
  machine.version += ", driver " + cuda_version(driver);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    machine.detail = cudaGetErrorString(status);
    return machine;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a device's properties");
    const DeviceInfo device = capped({properties.major * 10 + properties.minor, properties.multiProcessorCount,
                                      static_cast<int>(properties.sharedMemPerBlockOptin)});
    machine.devices.push_back(device);
    const std::string capability = dotted(device.capability / 10, device.capability % 10);
    machine.hardware_names.push_back(std::string(properties.name) + ", capability " + capability +
                                     ", multiprocessors " + std::to_string(device.multiprocessors));
    machine.usable = machine.usable || device.capability >= kOldestCapability;
    machine.detail.append(index == 0 ? "" : "; ").append(properties.name).append(", compute capability ");
    machine.detail.append(capability);
    if (device.capability < kOldestCapability) machine.detail.append(" (8.0 or later is needed)");
  }
  return machine;
}

const Machine& machine() {
  static const Machine found = survey();
  return found;
}

struct ContextCalls {
  decltype(cuCtxGetCurrent)* get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not blamed on a later call
  fail(status == cudaErrorMemoryAllocation ? Status::out_of_memory : Status::device_error, "cuda", action,
       " failed: ", cudaGetErrorString(status));
}

const DeviceInfo& device_info(int device) { return machine().devices[static_cast<std::size_t>(device)]; }

const char* hardware_name(int device) { return machine().hardware_names[static_cast<std::size_t>(device)].c_str(); }

BackendInfo describe() { return {machine().usable, machine().version.c_str(), machine().detail.c_str()}; }

void check_device(const char* operation, int device) {
  if (device < 0 || device >= std::ssize(machine().devices) || device_info(device).capability < kOldestCapability) {
    fail(Status::unsupported, operation, "cuda:", device, " is not available: ", machine().detail);
  }
}

DeviceGuard::DeviceGuard(int device) {
  CUcontext context = nullptr;  // a new thread has none
  int current = -1;
  if (context_calls().get(&context) == CUDA_SUCCESS && context != nullptr)
    check(cudaGetDevice(&current), "finding the current device");
  if (current == device) return;
  check(cudaSetDevice(device), "choosing the device");
  switched_ = true;
  previous_context_ = context;
}

DeviceGuard::~DeviceGuard() {  // NOLINT(bugprone-exception-escape): the constructor has found the functions
  if (switched_) context_calls().set(static_cast<CUcontext>(previous_context_));
}

std::byte* allocate(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating");
  return static_cast<std::byte*>(data);
}

void release(std::byte* data, int device) noexcept {
  try {
    const DeviceGuard guard(device);
    cudaFree(data);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a device that cannot be reached has taken its memory with it
  }
}

void wait(void* stream) { check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream"); }

void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "copying");
  wait(stream);
}

}  // namespace nullskip::cuda
