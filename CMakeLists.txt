cmake_minimum_required(VERSION 3.24)
project(fapr_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include(csrc/builds.cmake)
add_subdirectory(csrc/frozen)
add_subdirectory(csrc/layers)
add_subdirectory(csrc/masks)
