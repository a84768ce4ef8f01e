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

foreach(name run_bundles run_operator)
  add_executable(${name} c/${name}.c)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE -Wall -Wpedantic $<$<BOOL:${WAVESMITH_WERROR}>:-Werror>)
endforeach()
# tests/python runs this one, as it needs a GPU or the stand-in for one.
target_link_libraries(run_bundles PRIVATE wavesmith_runtime)
target_link_libraries(run_operator PRIVATE wavesmith m)
add_test(NAME example.run_operator COMMAND run_operator)

# tests/frameworks runs these, beside transformers.
add_subdirectory(llm)

get_directory_property(example_tests TESTS)
set_property(TEST ${example_tests} APPEND PROPERTY ENVIRONMENT WAVESMITH_CACHE_DIR=${PROJECT_BINARY_DIR}/tests/cache)
