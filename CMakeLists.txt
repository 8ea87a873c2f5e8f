cmake_minimum_required(VERSION 3.24)
# Microsoft's compiler lacks the vector types, and GCC misaligns them there. pip brings Zig, which holds a Clang.
if(CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL "Windows")
  set(CMAKE_CXX_COMPILER python-zig c++ -target native-windows-gnu -mcpu=baseline)
endif()
project(fapr_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

include(csrc/builds.cmake)
add_subdirectory(csrc/frozen)
add_subdirectory(csrc/layers)
add_subdirectory(csrc/masks)
