find_package(CLI11 REQUIRED)

add_executable(llm_compile compile.cpp architecture.cpp)
target_link_libraries(llm_compile PRIVATE wavesmith)

# One program, linked twice: to the small library for GPUs, and to the full one for its emulator.
add_library(llm_objects OBJECT generate.cpp)
target_include_directories(llm_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)
add_executable(llm $<TARGET_OBJECTS:llm_objects>)
target_link_libraries(llm PRIVATE wavesmith_runtime)
add_executable(llm_emulated $<TARGET_OBJECTS:llm_objects>)
target_link_libraries(llm_emulated PRIVATE wavesmith)

foreach(target llm_compile llm_objects llm llm_emulated)
  wavesmith_compile_options(${target})
  target_link_libraries(${target} PRIVATE CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads)
  # The host only queues kernels, and these headers are slow to optimise.
  target_compile_options(${target} PRIVATE -O0)
endforeach()
