add_executable(stream_k_example stream_k_example.cpp)
wavesmith_compile_options(stream_k_example)
target_include_directories(stream_k_example PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(stream_k_example PRIVATE wavesmith fmt::fmt)

find_package(benchmark REQUIRED)
add_executable(host_costs host_costs.cpp)
wavesmith_compile_options(host_costs)
target_link_libraries(host_costs PRIVATE wavesmith benchmark::benchmark)

add_executable(gemm_sweep gemm_sweep.cpp)
wavesmith_compile_options(gemm_sweep)
target_link_libraries(gemm_sweep PRIVATE wavesmith fmt::fmt)

# The library does not export the cost model, so this has the same sources compiled in.
set(model_sources config.cpp cost_model.cpp operands.cpp)
list(TRANSFORM model_sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/gemm/)
add_executable(gemm_fit gemm_fit.cpp ${model_sources})
wavesmith_compile_options(gemm_fit)
target_include_directories(gemm_fit PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(gemm_fit PRIVATE wavesmith fmt::fmt)
