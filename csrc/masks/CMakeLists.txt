pybind11_add_module(_masks_cpu NO_EXTRAS cpu.cpp)
# Without the last two, selects and square roots keep loops from vectorising.
target_compile_options(_masks_cpu PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math)
install(TARGETS _masks_cpu LIBRARY DESTINATION fapr_fast)

include(CMakeDependentOption)
# On Windows nvcc needs Microsoft's compiler, which has no 128-bit integers.
cmake_dependent_option(FAPR_CUDA "Build the CUDA module if nvcc is found" ON "NOT WIN32" OFF)
if(FAPR_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT FAPR_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Not building the CUDA module: GPU masks will go through the CPU")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # PTX for the oldest GPU that this nvcc and PyTorch share serves all that have no machine code here.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 75 80 90 120)
    if(known MATCHES "sm_${architecture}")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
endif()
enable_language(CUDA)

pybind11_add_module(_masks_cuda NO_EXTRAS cuda.cu)
set_target_properties(_masks_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
target_compile_options(_masks_cuda PRIVATE --extended-lambda)
install(TARGETS _masks_cuda LIBRARY DESTINATION fapr_fast)
