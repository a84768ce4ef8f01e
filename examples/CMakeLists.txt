# Each example checks its own result, so each is a test too.
file(GLOB examples CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  wavesmith_compile_options(${name})
  target_link_libraries(${name} PRIVATE wavesmith)
  add_test(NAME example.${name} COMMAND ${name})
endforeach()
