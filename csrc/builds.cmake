# One source, one module per instruction set. Separate modules keep the linker from merging an inline
# function built for AVX-512 into code that must run without it.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" x86)  # of the target, which under Rosetta is not the machine
# Generic tuning splits unaligned 256-bit loads in two.
set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq $<$<PLATFORM_ID:Windows>:-mevex512>)  # Zig asks for it

function(add_build name flags)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -Wall ${flags})
  install(TARGETS ${name} DESTINATION fapr_fast)
endfunction()

function(add_builds stem)
  add_build(${stem}_baseline "" ${ARGN})
  if(x86)
    add_build(${stem}_avx2 "${avx2}" ${ARGN})
    add_build(${stem}_avx512 "${avx512}" ${ARGN})
  endif()
endfunction()
