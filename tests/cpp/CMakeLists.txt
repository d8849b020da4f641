enable_language(C)
if(NULLSKIP_GTEST_SOURCE) # for a cross build, whose platform has no GoogleTest installed
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${NULLSKIP_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()

# The library's objects are linked in, so that the tests reach its internals and the program runs from anywhere.
add_executable(nullskip_tests
  block_case.cpp
  block_format_test.cpp
  block_kernel_test.cpp
  block_layout_test.cpp
  block_survey_test.cpp
  c_api_cases.c
  c_api_test.cpp
  cache_folder.cpp
  check_test.cpp
  codes_test.cpp
  cpu_edges_test.cpp
  dispatcher_test.cpp
  double_test.cpp
  format_test.cpp
  int8_test.cpp
  kernel_test.cpp
  mlp_test.cpp
  owning_test.cpp
  planner_test.cpp
  quantize_test.cpp
  race_test.cpp
  scalar_test.cpp
  support.cpp
  threads_test.cpp
  together_test.cpp
  train_test.cpp
  tuner_test.cpp
  tuning_file_test.cpp
  unstructured_format_test.cpp
  unstructured_input_test.cpp
  unstructured_kernel_test.cpp
  unstructured_layout_test.cpp)
if(nullskip_cuda)
  target_sources(nullskip_tests PRIVATE schedule_test.cpp)
endif()
set_target_properties(nullskip_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(nullskip_tests PRIVATE "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic>")
target_precompile_headers(nullskip_tests PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<gtest/gtest.h$<ANGLE-R>>")
target_link_libraries(nullskip_tests PRIVATE nullskip_objects GTest::gtest_main)

# One test starts threads in a forked child. ThreadSanitizer must be told to allow that, and qemu itself aborts there.
if(CMAKE_CROSSCOMPILING_EMULATOR)
  set(filter --gtest_filter=-Pool.WorksInAForkedChild*)
endif()
add_test(NAME nullskip_tests COMMAND nullskip_tests ${filter})
set_tests_properties(nullskip_tests PROPERTIES TIMEOUT 1800 ENVIRONMENT TSAN_OPTIONS=die_after_fork=0)
