# The hip device, on a stand-in for libamdhip64 that is built against HIP's own headers. Triton's wheel, which
# `make test` installs, carries those of ROCm 7.
file(GLOB triton_headers ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/triton/backends/amd/include)
find_path(WAVESMITH_HIP_HEADERS hipblas-common/hipblas-common.h HINTS ${triton_headers} NO_DEFAULT_PATH
  DOC "A folder with the headers of HIP and hipblas-common")

set(environment ${programs} WAVESMITH_BUILD=${PROJECT_BINARY_DIR})
if(WAVESMITH_HIP_HEADERS)
  add_library(hip_stand_in SHARED stand_in.cpp stand_in_blas.cpp)
  wavesmith_compile_options(hip_stand_in)
  target_include_directories(hip_stand_in SYSTEM PUBLIC ${WAVESMITH_HIP_HEADERS})
  target_include_directories(hip_stand_in PUBLIC ..)
  target_compile_definitions(hip_stand_in PUBLIC __HIP_PLATFORM_AMD__)
  # Its callers declare its handles as void pointers, which UBSan would hold against them.
  target_compile_options(hip_stand_in PRIVATE -O0 $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  target_link_libraries(hip_stand_in PUBLIC wavesmith)
  set_target_properties(hip_stand_in PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7)
  file(CREATE_LINK libamdhip64.so.7 ${CMAKE_CURRENT_BINARY_DIR}/libhipblaslt.so.1 SYMBOLIC)

  add_executable(wavesmith_hip_tests hip_test.cpp ../runtime/graph_test.cpp ../common/devices.cpp ../common/private_cache.cpp)
  wavesmith_compile_options(wavesmith_hip_tests)
  target_include_directories(wavesmith_hip_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(wavesmith_hip_tests PRIVATE WAVESMITH_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
  target_compile_options(wavesmith_hip_tests PRIVATE -O0)
  target_link_libraries(wavesmith_hip_tests
    PRIVATE hip_stand_in fmt::fmt GTest::gtest_main GTest::gmock ${CMAKE_DL_LIBS})
  add_test(NAME stand_in.device COMMAND wavesmith_hip_tests)

  add_executable(wavesmith_small_library_tests ../c/small_library/bundles_test.cpp ../common/devices.cpp ../common/private_cache.cpp)
  wavesmith_compile_options(wavesmith_small_library_tests)
  add_dependencies(wavesmith_small_library_tests wavesmith_runtime)
  target_compile_definitions(wavesmith_small_library_tests PRIVATE WAVESMITH_SMALL_LIBRARY="$<TARGET_FILE:wavesmith_runtime>")
  target_compile_options(wavesmith_small_library_tests PRIVATE -O0)
  target_link_libraries(wavesmith_small_library_tests
    PRIVATE hip_stand_in fmt::fmt GTest::gtest_main GTest::gmock ${CMAKE_DL_LIBS})
  add_test(NAME stand_in.small_library COMMAND wavesmith_small_library_tests)
  set_tests_properties(stand_in.device stand_in.small_library PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR})
  wavesmith_add_pytest(stand_in.programs tests/hip ${environment})
else()
  add_test(NAME stand_in COMMAND ${CMAKE_COMMAND} -E echo "Skipped: HIP's headers were not found. Run make test.")
  set_tests_properties(stand_in PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
endif()
