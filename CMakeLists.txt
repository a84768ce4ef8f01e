cmake_minimum_required(VERSION 3.25)
project(Wavesmith VERSION 0.1.0 LANGUAGES C CXX)

option(WAVESMITH_BUILD_CLI "Build the command line" ${PROJECT_IS_TOP_LEVEL})
option(WAVESMITH_BUILD_TESTS "Build the tests, the examples and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(WAVESMITH_BUILD_PYTHON "Build the Python package, which takes Python and nanobind" OFF)
option(WAVESMITH_UNITY_BUILD "Compile each folder's sources together: faster when whole, slower after one edit" ON)
option(WAVESMITH_WERROR "Treat warnings as errors" OFF)

set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(GNUInstallDirs)
include(cmake/CompileOptions.cmake)
include(cmake/StaticLLVM.cmake)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)

# Clang does not carry a namespace's visibility from a declaration to its definition, as GCC does. So there the files
# that define the public API export all that they have; the others, and with them all that names LLVM, stay hidden.
file(GLOB_RECURSE public_sources CONFIGURE_DEPENDS src/*.cpp)
set(internal_sources ${public_sources})
list(FILTER public_sources INCLUDE REGEX "/src/((support|target|builder|tile|runtime|kernels|kernels/[a-z]*)/[^/]*|ir/function.cpp|codegen/compile.cpp|sim/report.cpp)$")
list(REMOVE_ITEM internal_sources ${public_sources})
add_library(wavesmith SHARED ${public_sources} $<TARGET_OBJECTS:wavesmith_internals>)
add_library(wavesmith_internals OBJECT ${internal_sources})
add_library(Wavesmith::wavesmith ALIAS wavesmith)
foreach(target wavesmith wavesmith_internals)
  wavesmith_compile_options(${target})
  wavesmith_join_sources(${target} 12)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src)
  target_link_libraries(${target}
    PRIVATE wavesmith_llvm fmt::fmt nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON POSITION_INDEPENDENT_CODE ON)
endforeach()
# Seen beside their callers, these make clang-tidy think that destructors may open a driver, and throw.
set_source_files_properties(src/runtime/cuda/driver.cpp src/runtime/hip/driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(wavesmith_internals PRIVATE ${WAVESMITH_UNUSED_BACK_ENDS})
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  set_target_properties(wavesmith PROPERTIES CXX_VISIBILITY_PRESET default)
else()
  # In a unity build GCC takes the sources for headers, where a member of a local type would be a mistake.
  target_compile_options(wavesmith PRIVATE -Wno-subobject-linkage)
endif()
# The compile cache tells one build of the library from another by its build id.
target_link_options(wavesmith PRIVATE "LINKER:--build-id"
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:--gc-sections" "LINKER:--as-needed")
set_target_properties(wavesmith PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

if(WAVESMITH_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(WAVESMITH_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(WAVESMITH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
include(cmake/Install.cmake)
