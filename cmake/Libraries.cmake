# libwavesmith, which has everything, and libwavesmith_runtime, which runs bundles and has no LLVM.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp c/*.cpp)

# Moves the sources whose path matches into a list of their own.
function(wavesmith_take_sources name)
  list(JOIN ARGN "|" choices)
  set(taken ${sources})
  list(FILTER taken INCLUDE REGEX "/(${choices})\\.cpp$")
  list(REMOVE_ITEM sources ${taken})
  set(${name} ${taken} PARENT_SCOPE)
  set(sources ${sources} PARENT_SCOPE)
endfunction()

wavesmith_take_sources(runtime_only src/runtime/no_simulator)
wavesmith_take_sources(common_sources c/runtime "src/support/[^/]*" "src/target/(gpus|target|chips/[^/]*)"
  "src/ir/(function|verify_signature)" "src/runtime/(argument_errors|buffer|device|overlap|print_log|program|stream)" "src/runtime/(cuda|gpu|hip)/[^/]*"
  "src/runtime/bundle/(bundle|formula|formula_parser|missing_outputs|open|outputs|packed_run|recent_runs|recipe|run|workspaces)")
# These mostly record kernels, which is quick without optimisation. The GEMM's cost model and reference are not.
wavesmith_take_sources(gemm_sources "src/kernels/gemm/[^/]*")
wavesmith_take_sources(operator_sources "src/kernels/[^/]*/[^/]*")
# Clang does not carry a namespace's visibility from a declaration to its definition, as GCC does. So there the files
# that define the public API export all that they have; the others, and with them all that names LLVM, stay hidden.
wavesmith_take_sources(public_sources "c/[^/]*" "src/(target|builder|tile|runtime|runtime/bundle|operator|kernels)/[^/]*"
  "src/tile/arch/[^/]*" src/codegen/compile src/sim/report)

add_library(wavesmith_common OBJECT ${common_sources})
add_library(wavesmith_internals OBJECT ${sources})
add_library(wavesmith_operators OBJECT ${operator_sources})
add_library(wavesmith SHARED ${public_sources} ${gemm_sources} $<TARGET_OBJECTS:wavesmith_common>
  $<TARGET_OBJECTS:wavesmith_internals> $<TARGET_OBJECTS:wavesmith_operators>)
add_library(wavesmith_runtime SHARED ${runtime_only} $<TARGET_OBJECTS:wavesmith_common>)

foreach(target wavesmith wavesmith_common wavesmith_internals)
  target_compile_options(${target} PRIVATE ${WAVESMITH_CORE_OPTIONS})
endforeach()
foreach(target wavesmith wavesmith_runtime wavesmith_common wavesmith_internals wavesmith_operators)
  wavesmith_compile_options(${target})
  wavesmith_join_sources(${target} 12)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src)
  # In a unity build GCC takes the sources for headers, where a member of a local type would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON POSITION_INDEPENDENT_CODE ON)
endforeach()
foreach(target wavesmith wavesmith_internals wavesmith_operators)
  target_link_libraries(${target} PRIVATE wavesmith_llvm fmt::fmt)
endforeach()
# The small library needs nothing but C++'s own, and keeps only the functions that its C interface reaches.
foreach(target wavesmith_runtime wavesmith_common)
  target_link_libraries(${target} PRIVATE fmt::fmt-header-only)
  target_compile_options(${target} PRIVATE -ffunction-sections -fdata-sections)
endforeach()
set_source_files_properties(c/runtime.cpp PROPERTIES COMPILE_DEFINITIONS WAVESMITH_VERSION="${PROJECT_VERSION}")
# Every launch runs through these files, which call each other in small steps.
target_compile_options(wavesmith_common PRIVATE -fno-semantic-interposition)
# A C program need not be told to use C++20.
set_property(TARGET wavesmith_runtime PROPERTY INTERFACE_COMPILE_FEATURES "")

# Seen beside their callers, these make clang-tidy think that destructors may open a driver, and throw.
set_source_files_properties(src/runtime/cuda/driver.cpp src/runtime/hip/driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(wavesmith_internals PRIVATE ${WAVESMITH_UNUSED_BACK_ENDS})
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  set_target_properties(wavesmith wavesmith_common wavesmith_operators PROPERTIES CXX_VISIBILITY_PRESET default)
endif()

function(wavesmith_finish_library target exports binary_version)
  add_library(Wavesmith::${target} ALIAS ${target})
  wavesmith_embed_cxx_library(${target})
  # The compile cache tells one build of the library from another by its build id.
  target_link_options(${target} PRIVATE
    "LINKER:--build-id" "LINKER:--version-script=${exports}" "LINKER:--gc-sections" "LINKER:--as-needed")
  set_target_properties(${target} PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${binary_version} LINK_DEPENDS ${exports})
endfunction()
# C++ programs are built again for a new minor version. The C interface only grows, so C programs are not.
wavesmith_finish_library(wavesmith ${PROJECT_SOURCE_DIR}/cmake/exports.map ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
wavesmith_finish_library(wavesmith_runtime ${PROJECT_SOURCE_DIR}/cmake/runtime_exports.map 0)
