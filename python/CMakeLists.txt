# Lays out an importable package at <build>/python/wavesmith. The target wavesmith_python builds all of it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/wavesmith)
set(CMAKE_CXX_STANDARD 20)  # For nanobind's own sources too.

# Debian's and Ubuntu's pyconfig.h includes another from a folder that a compiler with its own sysroot does not search.
set(multiarch x86_64-linux-gnu/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
if(WAVESMITH_CONDA_PREFIX AND EXISTS ${Python_INCLUDE_DIRS}/../${multiarch}/pyconfig.h)
  configure_file(${Python_INCLUDE_DIRS}/../${multiarch}/pyconfig.h include/${multiarch}/pyconfig.h COPYONLY)
  include_directories(SYSTEM ${CMAKE_CURRENT_BINARY_DIR}/include)
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(wavesmith_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN wavesmith ${sources})
wavesmith_compile_options(wavesmith_core)
wavesmith_embed_cxx_library(wavesmith_core)
wavesmith_join_sources(wavesmith_core 8)
target_link_libraries(wavesmith_core PRIVATE wavesmith fmt::fmt Threads::Threads)
set_target_properties(wavesmith_core PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)

# Links, so that an edit needs no build.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/wavesmith wavesmith/*.py wavesmith/py.typed)
file(GLOB old_links ${package}/*.py)
file(REMOVE ${old_links} ${package}/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/wavesmith/${module} ${package}/${module} SYMBOLIC)
endforeach()

nanobind_add_stub(wavesmith_python MODULE wavesmith._core RECURSIVE INCLUDE_PRIVATE OUTPUT_PATH ${package}
  OUTPUT ${package}/_core/__init__.pyi ${package}/_core/amd.pyi ${package}/_core/hopper.pyi
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS wavesmith_core)

if(SKBUILD)
  set_target_properties(wavesmith_core PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS wavesmith_core LIBRARY DESTINATION .)
  install(DIRECTORY ${package}/_core DESTINATION .)
endif()
