# Each example checks its own result, so each is a test too. Given a simulator, it turns the checker on.
file(GLOB examples CONFIGURE_DEPENDS *.cpp tutorial/*.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  wavesmith_compile_options(${name})
  target_link_libraries(${name} PRIVATE wavesmith)
  add_test(NAME example.${name} COMMAND ${name})
  foreach(target gfx942 gfx950 sm_90a)
    add_test(NAME example.${name}.${target} COMMAND ${name} sim:${target})
  endforeach()
  foreach(target gfx942 gfx950)
    add_test(NAME example.${name}.emu_${target} COMMAND ${name} emu:${target})
  endforeach()
endforeach()

# tests/python runs it, as it needs a GPU or the stand-in for one.
add_executable(run_bundles c/run_bundles.c)
set_target_properties(run_bundles PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(run_bundles PRIVATE -Wall -Wpedantic $<$<BOOL:${WAVESMITH_WERROR}>:-Werror>)
target_link_libraries(run_bundles PRIVATE wavesmith_runtime)

get_directory_property(example_tests TESTS)
set_property(TEST ${example_tests} APPEND PROPERTY ENVIRONMENT WAVESMITH_CACHE_DIR=${PROJECT_BINARY_DIR}/tests/cache)
