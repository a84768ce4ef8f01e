# A user's project. `check` copies it, with the tutorial's first lesson, to a folder outside the checkout.
cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES CXX)

if(WAVESMITH_URL)
  include(FetchContent)
  FetchContent_Declare(Wavesmith GIT_REPOSITORY ${WAVESMITH_URL} GIT_TAG main)
  FetchContent_MakeAvailable(Wavesmith)
else()
  find_package(Wavesmith 0.1 REQUIRED)
endif()

add_executable(saxpy 01_saxpy.cpp)
target_link_libraries(saxpy PRIVATE Wavesmith::wavesmith)
