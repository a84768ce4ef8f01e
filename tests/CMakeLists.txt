find_package(GTest REQUIRED)

# The folders mirror src/. They make one program, so that it is easy to carry to a GPU.
file(GLOB test_sources CONFIGURE_DEPENDS
  common/*.cpp support/*.cpp target/*.cpp ir/*.cpp builder/*.cpp tile/*.cpp codegen/*.cpp sim/*.cpp
  runtime/*.cpp kernels/*.cpp conformance/*.cpp)
add_executable(wavesmith_tests ${test_sources})
wavesmith_compile_options(wavesmith_tests)
target_include_directories(wavesmith_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
# Tests are mostly lambdas and macros, which are slow to optimise and gain nothing by it.
target_compile_options(wavesmith_tests PRIVATE -O1)
target_link_libraries(wavesmith_tests PRIVATE wavesmith fmt::fmt GTest::gtest_main GTest::gmock ${CMAKE_DL_LIBS})

include(GoogleTest)
gtest_discover_tests(wavesmith_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
