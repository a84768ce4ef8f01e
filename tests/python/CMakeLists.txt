add_executable(wavesmith_tutorial_ir tutorial_ir.cpp)
wavesmith_compile_options(wavesmith_tutorial_ir)
target_compile_options(wavesmith_tutorial_ir PRIVATE -O0)
target_link_libraries(wavesmith_tutorial_ir PRIVATE wavesmith)

file(GLOB python_tests CONFIGURE_DEPENDS test_*.py)
foreach(path IN LISTS python_tests)
  cmake_path(GET path STEM name)
  wavesmith_add_pytest(python.${name} ${path} PYTHONPATH=${PROJECT_BINARY_DIR}/python
    WAVESMITH_BUILD=${PROJECT_BINARY_DIR} WAVESMITH_PROGRAM=$<TARGET_FILE:wavesmith_cli>
    WAVESMITH_TUTORIAL_IR=$<TARGET_FILE:wavesmith_tutorial_ir>)
endforeach()
