// The part of PyTorch's stable C ABI (torch 2.10 and later) that the adapter uses. Declaring it here and resolving
// it at load time means no torch at build time, and one binary for every Python and torch.
#pragma once

#include <cstdint>

struct AtenTensorOpaque;
struct TorchLibraryOpaque;

namespace nullskip::torch {

using TensorHandle = AtenTensorOpaque*;
using LibraryHandle = TorchLibraryOpaque*;
using StackValue = std::uint64_t;
using BoxedKernel = void (*)(StackValue* stack, std::uint64_t arguments, std::uint64_t results);

inline constexpr std::uint64_t kAbiVersion = std::uint64_t{2} << 56 | std::uint64_t{10} << 48;

// Members carry their symbols' names. Each returns 0 for success.
struct StableAbi {
  std::int32_t (*aoti_torch_library_init_impl)(const char* space, const char* key, const char* file, std::uint32_t line,
                                               LibraryHandle* library);
  std::int32_t (*torch_library_impl)(LibraryHandle library, const char* name, BoxedKernel kernel, std::uint64_t abi);
  std::int32_t (*aoti_torch_get_dim)(TensorHandle tensor, std::int64_t* dim);
  std::int32_t (*aoti_torch_get_sizes)(TensorHandle tensor, std::int64_t** sizes);
  std::int32_t (*aoti_torch_get_strides)(TensorHandle tensor, std::int64_t** strides);
  std::int32_t (*aoti_torch_get_dtype)(TensorHandle tensor, std::int32_t* dtype);
  std::int32_t (*aoti_torch_get_device_type)(TensorHandle tensor, std::int32_t* type);
  std::int32_t (*aoti_torch_get_device_index)(TensorHandle tensor, std::int32_t* index);
  std::int32_t (*aoti_torch_get_data_ptr)(TensorHandle tensor, void** data);
  std::int32_t (*aoti_torch_get_storage_size)(TensorHandle tensor, std::int64_t* bytes);
  std::int32_t (*aoti_torch_get_storage_offset)(TensorHandle tensor, std::int64_t* offset);
  // NOLINTNEXTLINE(bugprone-reserved-identifier): torch chose the name
  std::int32_t (*aoti_torch__reinterpret_tensor)(TensorHandle base, std::int64_t dim, const std::int64_t* sizes,
                                                 const std::int64_t* strides, std::int64_t offset, TensorHandle* view);
  std::int32_t (*aoti_torch_empty_strided)(std::int64_t dim, const std::int64_t* sizes, const std::int64_t* strides,
                                           std::int32_t dtype, std::int32_t device_type, std::int32_t device_index,
                                           TensorHandle* tensor);
  std::int32_t (*aoti_torch_create_tensor_from_blob)(void* data, std::int64_t dim, const std::int64_t* sizes,
                                                     const std::int64_t* strides, std::int64_t offset,
                                                     std::int32_t dtype, std::int32_t device_type,
                                                     std::int32_t device_index, TensorHandle* tensor);
  std::int32_t (*aoti_torch_copy_)(TensorHandle to, TensorHandle from, std::int32_t non_blocking);
  std::int32_t (*aoti_torch_delete_tensor_object)(TensorHandle tensor);
  std::int32_t (*torch_parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                     void (*body)(std::int64_t, std::int64_t, void*), void* closure);
  std::int32_t (*torch_get_num_threads)(std::uint32_t* count);
  std::int32_t (*aoti_torch_cpu_mm_out)(TensorHandle out, TensorHandle left, TensorHandle right);

  // The rest are null in a torch without CUDA.
  std::int32_t (*aoti_torch_get_current_cuda_stream)(std::int32_t device, void** stream);
  std::int32_t (*aoti_torch_cuda_mm_out)(TensorHandle out, TensorHandle left, TensorHandle right);
  std::int32_t (*aoti_torch_cuda_addmm_out)(TensorHandle out, TensorHandle term, TensorHandle left, TensorHandle right,
                                            double beta, double alpha);
};

// Resolved on first use, from the torch that the process has loaded.
const StableAbi& abi();

// The value of a constant that the ABI offers as a function, such as aoti_torch_dtype_float16.
std::int32_t abi_constant(const char* symbol);

}  // namespace nullskip::torch
