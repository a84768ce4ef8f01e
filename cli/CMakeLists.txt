find_package(CLI11 2.1 REQUIRED)

# Objects, so that the tests can link the same program against a GEMM that is wrong on purpose, or with another main.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM cli_sources ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(wavesmith_cli_objects OBJECT ${cli_sources})
wavesmith_compile_options(wavesmith_cli_objects)
wavesmith_join_sources(wavesmith_cli_objects 12)
target_include_directories(wavesmith_cli_objects PRIVATE .)
target_link_libraries(wavesmith_cli_objects
  PUBLIC wavesmith
  PRIVATE fmt::fmt CLI11::CLI11 nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_DEFINITIONS WAVESMITH_VERSION="${PROJECT_VERSION}")

add_library(wavesmith_cli_main OBJECT main.cpp)
wavesmith_compile_options(wavesmith_cli_main)
target_include_directories(wavesmith_cli_main PRIVATE .)
target_link_libraries(wavesmith_cli_main PRIVATE wavesmith fmt::fmt nlohmann_json::nlohmann_json)

add_executable(wavesmith_cli)
wavesmith_compile_options(wavesmith_cli)
wavesmith_embed_cxx_library(wavesmith_cli)
target_link_libraries(wavesmith_cli PRIVATE wavesmith_cli_main wavesmith_cli_objects)
# The library is found by a relative path, so that the build folder and the installed tree can both be moved.
# One path serves both: CMake would pad a separate one with empty entries, which mean the working directory.
file(RELATIVE_PATH library_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(wavesmith_cli PROPERTIES
  OUTPUT_NAME wavesmith
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/${library_folder}")
install(TARGETS wavesmith_cli)
