# One source, one module per instruction set. Separate modules keep the linker from merging an inline
# function built for AVX-512 into code that must run without it.
function(add_layers name)
  pybind11_add_module(${name} NO_EXTRAS
    context.cpp convolution.cpp decode.cpp gated_update.cpp kan.cpp module.cpp norm.cpp stage.cpp transformer.cpp
    upsample_conv.cpp weight_gradient.cpp)
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -Wall ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS ${name} DESTINATION fapr_fast)
endfunction()

add_layers(_layers_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Generic tuning splits unaligned 256-bit loads in two.
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_layers(_layers_avx2 ${avx2})
  add_layers(_layers_avx512 ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()
