# A CMake toolchain file for the compiler, LLVM and libraries that scripts/install-dependencies puts in .toolchain.
# That compiler brings glibc 2.28's headers, so what it builds runs on that glibc and on every later one.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH WAVESMITH_CONDA_PREFIX)
cmake_path(APPEND WAVESMITH_CONDA_PREFIX .toolchain)
if(NOT EXISTS ${WAVESMITH_CONDA_PREFIX}/bin/llvm-config)
  message(FATAL_ERROR "There is no LLVM in ${WAVESMITH_CONDA_PREFIX}. "
    "Run WAVESMITH_TOOLCHAIN=conda-forge scripts/install-dependencies.")
endif()

set(CMAKE_C_COMPILER ${WAVESMITH_CONDA_PREFIX}/bin/gcc)
set(CMAKE_CXX_COMPILER ${WAVESMITH_CONDA_PREFIX}/bin/g++)
list(PREPEND CMAKE_PREFIX_PATH ${WAVESMITH_CONDA_PREFIX})
set(WAVESMITH_LLVM_CONFIG ${WAVESMITH_CONDA_PREFIX}/bin/llvm-config CACHE FILEPATH "LLVM 22's llvm-config")
set(WAVESMITH_LLD ${WAVESMITH_CONDA_PREFIX}/bin/ld.lld CACHE FILEPATH "The linker")
set(WAVESMITH_SELF_CONTAINED ON CACHE BOOL "")
