find_package(GTest REQUIRED)

# The folders mirror src/. They make one program, so that it is easy to carry to a GPU.
file(GLOB test_sources CONFIGURE_DEPENDS
  common/*.cpp support/*.cpp target/*.cpp ir/*.cpp builder/*.cpp tile/*.cpp codegen/*.cpp sim/*.cpp
  runtime/*.cpp operators/*.cpp kernels/*.cpp conformance/*.cpp c/*.cpp emulator/*.cpp fuzz/*.cpp)
set(WAVESMITH_TEST_ARCHIVE "" CACHE FILEPATH "Another build's libwavesmith_test_code.a, to run on this build's library")
if(WAVESMITH_TEST_ARCHIVE)
  add_library(wavesmith_test_code STATIC IMPORTED)
  set_target_properties(wavesmith_test_code PROPERTIES IMPORTED_LOCATION ${WAVESMITH_TEST_ARCHIVE})
else()
  add_library(wavesmith_test_code STATIC ${test_sources})
  wavesmith_compile_options(wavesmith_test_code)
  wavesmith_join_sources(wavesmith_test_code 8)
  target_include_directories(wavesmith_test_code PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  # Tests are mostly lambdas and macros, which are slow to optimise and gain nothing by it.
  target_compile_options(wavesmith_test_code PRIVATE -O1)
  target_link_libraries(wavesmith_test_code PRIVATE wavesmith fmt::fmt GTest::gmock)
endif()
add_executable(wavesmith_tests main.cpp)
wavesmith_compile_options(wavesmith_tests)
target_link_libraries(wavesmith_tests
  PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,wavesmith_test_code> wavesmith fmt::fmt GTest::gmock ${CMAKE_DL_LIBS})

include(GoogleTest)
gtest_discover_tests(wavesmith_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  PROPERTIES LABELS single)
if(WAVESMITH_TEST_ARCHIVE)
  # A sanitized program takes longer to start than most tests to run, so the usual run takes them in shards. It leaves
  # out those that need a GPU, the slowest sweeps, and the repetitions for further chips, whose host code is the same.
  set(left_out */cuda *_cuda */hip *_hip *gfx942 *gfx90a *sm_80 *sm_89
    EveryOperator.HasAReference* EveryOperator.IsTuned* EveryOperator.RefusesIn*
    GemmSweep.* GemmUnderTheChecker.* BatchInvariance.* AttentionExtremes.* AttentionResources.*
    GemmStreamK.NoBlockNeeds* GemmStreamK.OrderedSums*)
  list(JOIN left_out ":" left_out)
  foreach(shard RANGE 15)
    add_test(NAME shard.${shard} COMMAND wavesmith_tests --gtest_filter=-${left_out} --gtest_brief=1
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(shard.${shard} PROPERTIES LABELS shard ENVIRONMENT "GTEST_TOTAL_SHARDS=16;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endif()

# The mutation run never needs a GPU, so it is a program of its own. The library hides its table of
# operations, whose names the run prints.
file(GLOB mutation_sources CONFIGURE_DEPENDS mutation/*.cpp)
add_executable(wavesmith_mutation ${mutation_sources} common/devices.cpp ${PROJECT_SOURCE_DIR}/src/ir/opcode.cpp)
wavesmith_compile_options(wavesmith_mutation)
target_include_directories(wavesmith_mutation PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_options(wavesmith_mutation PRIVATE -O1)
target_link_libraries(wavesmith_mutation PRIVATE wavesmith fmt::fmt GTest::gtest_main GTest::gmock)
add_test(NAME mutation COMMAND wavesmith_mutation)

# Building needs no Python, so this is not looked for until the tests run. `make test` creates it.
set(WAVESMITH_TEST_PYTHON ${PROJECT_SOURCE_DIR}/.venv/bin/python CACHE FILEPATH "A Python with pytest and NumPy")

function(wavesmith_add_pytest name path)
  add_test(NAME ${name} COMMAND ${WAVESMITH_TEST_PYTHON} -m pytest ${path} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARGN}")
endfunction()

wavesmith_add_pytest(layers tests/layers WAVESMITH_LIBRARY=$<TARGET_FILE:wavesmith>)

# The kernels that vendor_tools/compare.py runs under compute-sanitizer and ncu.
file(GLOB vendor_tools_sources CONFIGURE_DEPENDS vendor_tools/*.cpp sim/faulty_*.cpp)
add_executable(wavesmith_vendor_tools ${vendor_tools_sources})
wavesmith_compile_options(wavesmith_vendor_tools)
wavesmith_join_sources(wavesmith_vendor_tools 8)
target_include_directories(wavesmith_vendor_tools PRIVATE .)
target_compile_options(wavesmith_vendor_tools PRIVATE -O0)
target_link_libraries(wavesmith_vendor_tools PRIVATE wavesmith fmt::fmt)
wavesmith_add_pytest(vendor_tools tests/vendor_tools WAVESMITH_VENDOR_TOOLS=$<TARGET_FILE:wavesmith_vendor_tools>)

if(WAVESMITH_BUILD_CLI)
  foreach(flaw faulty racy)
    add_executable(wavesmith_${flaw} cli/${flaw}_gemm.cpp)
    wavesmith_compile_options(wavesmith_${flaw})
    target_link_libraries(wavesmith_${flaw} PRIVATE wavesmith_cli_main wavesmith_cli_objects)
  endforeach()

  set(programs
    WAVESMITH_PROGRAM=$<TARGET_FILE:wavesmith_cli> WAVESMITH_FAULTY_PROGRAM=$<TARGET_FILE:wavesmith_faulty>
    WAVESMITH_RACY_PROGRAM=$<TARGET_FILE:wavesmith_racy>)
  file(GLOB cli_tests CONFIGURE_DEPENDS cli/test_*.py)
  foreach(path IN LISTS cli_tests)
    cmake_path(GET path STEM name)
    wavesmith_add_pytest(cli.${name} ${path} ${programs})
  endforeach()
  add_subdirectory(hip)
  add_subdirectory(parsers)
  foreach(name assembly clang triton)
    wavesmith_add_pytest(emulator.${name} tests/emulator/test_${name}.py ${programs}
      TRITON_CACHE_DIR=${PROJECT_SOURCE_DIR}/.venv/triton-cache)
  endforeach()

  foreach(route installed fetched)
    add_test(NAME package.${route} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check ${route} ${PROJECT_BINARY_DIR})
    set_tests_properties(package.${route} PROPERTIES
      LABELS package SKIP_RETURN_CODE 77 ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
  endforeach()
endif()

if(WAVESMITH_BUILD_PYTHON)
  add_subdirectory(python)
  wavesmith_add_pytest(accuracy tests/kernels PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  wavesmith_add_pytest(benchmarks tests/bench PYTHONPATH=${PROJECT_BINARY_DIR}/python WAVESMITH_BUILD=${PROJECT_BINARY_DIR})
  # One process, because PyTorch is slow to import.
  wavesmith_add_pytest(frameworks "tests/frameworks;tests/package" PYTHONPATH=${PROJECT_BINARY_DIR}/python
    WAVESMITH_BUILD=${PROJECT_BINARY_DIR})
  # The longest starts first, or it would end alone.
  set_tests_properties(frameworks PROPERTIES COST 1000)
endif()
