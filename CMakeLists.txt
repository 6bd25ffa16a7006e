cmake_minimum_required(VERSION 3.26)
project(te_softmax LANGUAGES CXX)

option(TE_SOFTMAX_CPU_ONLY "Leave the CUDA kernels out" OFF)
set(TE_SOFTMAX_CUDA_ARCH "" CACHE STRING "Build for one GPU architecture, such as 90, instead of all")
option(TE_SOFTMAX_WERROR "Treat compiler warnings as errors" OFF)
option(TE_SOFTMAX_SANITIZE "Build the C++ code with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TE_SOFTMAX_WERROR})
include_directories(csrc csrc/include)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(TE_SOFTMAX_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

add_library(te_softmax SHARED
  csrc/bindings/ort_library.cpp
  csrc/bindings/ort_node.cpp
  csrc/bindings/torch_threads.cpp
  csrc/core/api.cpp
  csrc/core/attention.cpp
  csrc/core/kernels.cpp
  csrc/core/next_token.cpp
  csrc/core/softmax.cpp
  csrc/core/tensor.cpp
  csrc/cpu/run.cpp
)

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(cpu_${isa} PRIVATE TS_ISA=${isa} TS_ISA_NAME="${isa}")
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_link_libraries(te_softmax PRIVATE cpu_${isa})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mfma -mf16c)
endif()

set(architectures "")
if(LINUX AND NOT TE_SOFTMAX_CPU_ONLY)
  include(cmake/cuda.cmake)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  string(REGEX REPLACE "([0-9a-z]+)-real" "sm_\\1" architectures "${architectures}")
  string(REGEX REPLACE "([0-9a-z]+)-virtual" "compute_\\1" architectures "${architectures}")
  target_sources(te_softmax PRIVATE
    csrc/cuda/attention_backward.cu
    csrc/cuda/attention_decode.cu
    csrc/cuda/attention_general.cu
    csrc/cuda/attention_general_backward.cu
    csrc/cuda/attention_prefill.cu
    csrc/cuda/copy.cu
    csrc/cuda/counters.cu
    csrc/cuda/key_mask.cu
    csrc/cuda/launch.cu
    csrc/cuda/merge_splits.cu
    csrc/cuda/next_token.cu
    csrc/cuda/run.cpp
    csrc/cuda/softmax_backward.cu
    csrc/cuda/softmax_forward.cu
  )
  set_target_properties(te_softmax PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(te_softmax SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

  if("90a-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
    add_library(hopper OBJECT
      csrc/cuda/hopper/backward.cu
      csrc/cuda/hopper/backward_float32.cu
      csrc/cuda/hopper/operand.cu
      csrc/cuda/hopper/parts.cu
      csrc/cuda/hopper/prefill.cu
      csrc/cuda/hopper/prefill_float32.cu
    )
    set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_link_libraries(te_softmax PRIVATE hopper)
  endif()
  target_compile_definitions(te_softmax PRIVATE TS_HAS_HOPPER=$<TARGET_EXISTS:hopper>)
endif()
target_compile_definitions(te_softmax PRIVATE TS_CUDA_ARCHITECTURES="${architectures}")

if(LINUX)
  # ONNX Runtime closes the library with its session options, while sessions still use it.
  target_link_options(te_softmax PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map" "LINKER:-z,nodelete" "LINKER:-z,defs")
endif()
set_target_properties(te_softmax PROPERTIES SUFFIX .so)
install(TARGETS te_softmax LIBRARY DESTINATION onnx_ops)
