#include "torch/stable_abi.h"

#include <dlfcn.h>

#include "core/message.h"

namespace nullskip::torch {
namespace {

void* find(const char* library, const char* symbol) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle == nullptr ? nullptr : dlsym(handle, symbol);
}

template <class Function>
void resolve(Function*& function, const char* symbol) {
  function = reinterpret_cast<Function*>(find("libtorch_cpu.so", symbol));
  if (function == nullptr) {
    fail(Status::unsupported, "nullskip", "the loaded PyTorch has no ", symbol, "; it must be version 2.10 or later");
  }
}

StableAbi load() {
  StableAbi table{};
#define NULLSKIP_RESOLVE(name) resolve(table.name, #name)
  NULLSKIP_RESOLVE(aoti_torch_library_init_impl);
  NULLSKIP_RESOLVE(torch_library_impl);
  NULLSKIP_RESOLVE(aoti_torch_get_dim);
  NULLSKIP_RESOLVE(aoti_torch_get_sizes);
  NULLSKIP_RESOLVE(aoti_torch_get_strides);
  NULLSKIP_RESOLVE(aoti_torch_get_dtype);
  NULLSKIP_RESOLVE(aoti_torch_get_device_type);
  NULLSKIP_RESOLVE(aoti_torch_get_device_index);
  NULLSKIP_RESOLVE(aoti_torch_get_data_ptr);
  NULLSKIP_RESOLVE(aoti_torch_get_storage_size);
  NULLSKIP_RESOLVE(aoti_torch_get_storage_offset);
  NULLSKIP_RESOLVE(aoti_torch__reinterpret_tensor);
  NULLSKIP_RESOLVE(aoti_torch_empty_strided);
  NULLSKIP_RESOLVE(aoti_torch_create_tensor_from_blob);
  NULLSKIP_RESOLVE(aoti_torch_copy_);
  NULLSKIP_RESOLVE(aoti_torch_delete_tensor_object);
  NULLSKIP_RESOLVE(torch_parallel_for);
  NULLSKIP_RESOLVE(torch_get_num_threads);
  NULLSKIP_RESOLVE(aoti_torch_cpu_mm_out);
#undef NULLSKIP_RESOLVE
#define NULLSKIP_FIND(name) table.name = reinterpret_cast<decltype(table.name)>(find("libtorch_cuda.so", #name))
  NULLSKIP_FIND(aoti_torch_get_current_cuda_stream);
  NULLSKIP_FIND(aoti_torch_cuda_mm_out);
  NULLSKIP_FIND(aoti_torch_cuda_addmm_out);
#undef NULLSKIP_FIND
  return table;
}

}  // namespace

const StableAbi& abi() {
  static const StableAbi table = load();
  return table;
}

std::int32_t abi_constant(const char* symbol) {
  std::int32_t (*constant)() = nullptr;
  resolve(constant, symbol);
  return constant();
}

}  // namespace nullskip::torch
