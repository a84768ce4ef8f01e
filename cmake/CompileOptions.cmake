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
  if(WAVESMITH_LLD)
    cmake_path(GET WAVESMITH_LLD PARENT_PATH folder)
    target_link_options(${target} PRIVATE -B${folder} -fuse-ld=lld)
  endif()
endfunction()
