include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Wavesmith)
install(TARGETS wavesmith wavesmith_runtime EXPORT Wavesmith)
install(DIRECTORY include/ TYPE INCLUDE)
# The library's dependencies are all private, so the exported targets are the whole package.
install(EXPORT Wavesmith NAMESPACE Wavesmith:: FILE WavesmithConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(WavesmithConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/WavesmithConfigVersion.cmake DESTINATION ${package_folder})
