# It times with the command line's own code, so that its figure has the same method as `wavesmith bench`.
set(timing_sources bench/blaslt.cpp bench/device_check.cpp bench/workload.cpp shape.cpp)
list(TRANSFORM timing_sources PREPEND ${PROJECT_SOURCE_DIR}/cli/)
add_executable(stream_k_example stream_k_example.cpp ${timing_sources})
wavesmith_compile_options(stream_k_example)
target_include_directories(stream_k_example PRIVATE ${PROJECT_SOURCE_DIR}/cli ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(stream_k_example PRIVATE wavesmith fmt::fmt ${CMAKE_DL_LIBS})

find_package(benchmark REQUIRED)
add_executable(host_costs host_costs.cpp)
wavesmith_compile_options(host_costs)
target_link_libraries(host_costs PRIVATE wavesmith benchmark::benchmark)

add_executable(gemm_sweep gemm_sweep.cpp ${PROJECT_SOURCE_DIR}/cli/bench/blaslt.cpp)
wavesmith_compile_options(gemm_sweep)
target_include_directories(gemm_sweep PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(gemm_sweep PRIVATE wavesmith fmt::fmt ${CMAKE_DL_LIBS})

# The library does not export the cost model, so this has the same sources compiled in.
set(model_sources config.cpp cost_model.cpp operands.cpp)
list(TRANSFORM model_sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/gemm/)
add_executable(gemm_fit gemm_fit.cpp ${model_sources})
wavesmith_compile_options(gemm_fit)
target_include_directories(gemm_fit PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(gemm_fit PRIVATE wavesmith fmt::fmt)
