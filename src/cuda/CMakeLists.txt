find_package(CUDAToolkit REQUIRED)

set(hopper_sources block/prefill_by_bands.cu block/prefill_by_tokens.cu block/prefill.cu block/decode.cu block/widen.cu
  partial_sums.cu semi/decode.cu semi/prefill.cu semi/stream.cu train/sampled.cu)
set(portable_sources gate.cu quantize.cu staging.cu train/two_way.cu unstructured/decode.cu
  unstructured/expansion.cu unstructured/plain.cu unstructured/scatter.cu)
set(ampere_sources sweep.cu block/adopt.cu block/plain.cu block/sm80_decode.cu block/sm80_prefill.cu
  semi/plain.cu semi/sm80_decode.cu semi/sm80_prefill.cu train/block_jobs.cu train/softmax.cu
  train/transposed_index.cu)

# nvcc compiles each file for its own architectures. wgmma exists only in sm_90a. Portable files run on 8.0 and later,
# and use more of Hopper where they can. Ampere's have one PTX for all, so that a Hopper tests the very code that other
# GPUs run. Both kinds embed that PTX for GPUs after Hopper.
add_library(nullskip_cuda STATIC device.cpp kernels.cpp schedule.cpp stopwatch.cpp tensor_map.cpp
  ampere/plan.cpp unstructured/expand.cpp
  ${hopper_sources} ${portable_sources} ${ampere_sources})
set_target_properties(nullskip_cuda PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=sm_90;-gencode=arch=compute_80,code=compute_80")
set_source_files_properties(${ampere_sources} PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_80,code=sm_90;-gencode=arch=compute_80,code=compute_80")
target_compile_options(nullskip_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
if(NULLSKIP_STRICT)
  target_compile_options(nullskip_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
  set_target_properties(nullskip_cuda PROPERTIES CUDA_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/cmake/check-ptxas")
endif()
target_link_libraries(nullskip_cuda PRIVATE nullskip_settings CUDA::cudart_static)
target_link_libraries(nullskip_objects PUBLIC nullskip_cuda)
