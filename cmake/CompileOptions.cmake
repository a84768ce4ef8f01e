# The options that every target of this project is built with. None of them reaches a user's targets.

# lld links LLVM's archives in under a second, where GNU ld takes ten or more.
find_program(WAVESMITH_LLD ld.lld HINTS /usr/lib/llvm-22/bin)

function(wavesmith_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
  # The simulator must round each operation as the kernel asked, so the host compiler may fuse none.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off $<$<BOOL:${WAVESMITH_WERROR}>:-Werror>)
  # GCC 12 reports these falsely inside std::string, std::optional and std::variant.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    # A project that fetches us and names no build type would get a simulator that is ten times slower.
    target_compile_options(${target} PRIVATE -O2)
  endif()
  if(WAVESMITH_SELF_CONTAINED)
    target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY=1)
    # GCC 14 reports these falsely inside {fmt} 9's sources, and for references that a temporary view hands out.
    target_compile_options(${target} PRIVATE
      $<$<CXX_COMPILER_ID:GNU>:-Wno-array-bounds -Wno-stringop-overflow -Wno-dangling-reference>)
    target_link_options(${target} PRIVATE "LINKER:--as-needed")
  endif()
  if(WAVESMITH_LLD)
    cmake_path(GET WAVESMITH_LLD PARENT_PATH folder)
    target_link_options(${target} PRIVATE -B${folder} -fuse-ld=lld)
  endif()
endfunction()

# For what is installed. The host's libstdc++ may be older than the compiler's, and a Python process has often loaded
# it already. Our copy is hidden, so that the two never mix. libgcc_s stays shared, so exceptions pass between them.
function(wavesmith_embed_cxx_library target)
  if(WAVESMITH_SELF_CONTAINED)
    target_link_options(${target} PRIVATE -static-libstdc++ "LINKER:--exclude-libs,libstdc++.a" "LINKER:--gc-sections")
  endif()
endfunction()

# Most of a file's compile time goes on the templates that its neighbours instantiate too. So in a unity build, a
# folder's sources are compiled together, `together` at a time. Names that are local to them must differ.
function(wavesmith_join_sources target together)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${WAVESMITH_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "^/.*\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    cmake_path(GET relative PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    list(LENGTH in_${folder} count)
    list(APPEND in_${folder} ${source})
    math(EXPR part "${count} / ${together}")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${part})
  endforeach()
endfunction()
