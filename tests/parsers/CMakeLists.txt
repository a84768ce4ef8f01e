# Some parsers are hidden in the shared library, so these programs take its objects instead.
add_library(wavesmith_parser_entries OBJECT parsers.cpp command_line.cpp library.cpp bundles.cpp)
wavesmith_compile_options(wavesmith_parser_entries)
target_compile_options(wavesmith_parser_entries PRIVATE -O1)
target_include_directories(wavesmith_parser_entries
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(wavesmith_parser_entries PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
set_target_properties(wavesmith_parser_entries PROPERTIES UNITY_BUILD ${WAVESMITH_UNITY_BUILD})

function(wavesmith_add_parser_program name)
  add_executable(${name} ${ARGN}
    $<TARGET_OBJECTS:wavesmith> $<TARGET_OBJECTS:wavesmith_common> $<TARGET_OBJECTS:wavesmith_internals>
    $<TARGET_OBJECTS:wavesmith_operators> $<TARGET_OBJECTS:wavesmith_cli_objects>)
  wavesmith_compile_options(${name})
  target_link_libraries(${name} PRIVATE wavesmith_parser_entries wavesmith_llvm Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE "LINKER:--build-id" "LINKER:--gc-sections")
endfunction()

wavesmith_add_parser_program(wavesmith_parsers mutants_test.cpp hostile_inputs_test.cpp)
target_link_libraries(wavesmith_parsers PRIVATE GTest::gtest_main GTest::gmock)
set_target_properties(wavesmith_parsers PROPERTIES UNITY_BUILD ${WAVESMITH_UNITY_BUILD})
add_test(NAME parsers COMMAND wavesmith_parsers)

option(WAVESMITH_FUZZ "Build wavesmith_fuzzer, which needs Clang. Such a build is for the parsers alone" OFF)
if(WAVESMITH_FUZZ)
  # Only the parsers, and what first uses their results, are instrumented. That keeps the fuzzer's mind on them.
  set(sanitizers -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  set(patterns
    cli/io/*.cpp cli/bench/shapes_file.cpp cli/layout/*.cpp cli/arguments.cpp cli/run.cpp cli/shape.cpp
    src/builder/assembly.cpp src/builder/printf.cpp src/codegen/assembly_marks.cpp src/codegen/nvptx/log.cpp
    src/codegen/amdgpu/code_object.cpp src/codegen/amdgpu/wait_states.cpp src/sim/emulator/*.cpp
    src/runtime/binary_program.cpp src/runtime/compile_cache.cpp src/runtime/print_log.cpp src/runtime/bundle/*.cpp
    src/operator/tuning_file.cpp src/operator/settings.cpp src/kernels/gemm/config.cpp
    src/kernels/gemm/cost_model.cpp src/kernels/gemm/ranking.cpp)
  list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/)
  file(GLOB instrumented CONFIGURE_DEPENDS ${patterns})
  set_property(SOURCE ${instrumented} DIRECTORY ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/cli
    APPEND PROPERTY COMPILE_OPTIONS ${sanitizers} -gline-tables-only -D_GLIBCXX_ASSERTIONS)

  wavesmith_add_parser_program(wavesmith_fuzzer fuzzer.cpp)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.fuzzer_no_main-x86_64.a
    OUTPUT_VARIABLE libfuzzer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  target_link_libraries(wavesmith_fuzzer PRIVATE ${libfuzzer})
  foreach(target wavesmith wavesmith_fuzzer wavesmith_parsers)
    target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  endforeach()
endif()
