# Chooses the CUDA compiler and the architectures, then enables the language.

# The build requirements bring a compiler from PyPI. CUDACXX overrides it; without either, CMake
# looks on the PATH.
if(NOT DEFINED ENV{CUDACXX})
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia; print(';'.join(nvidia.__path__), end='')"
    OUTPUT_VARIABLE nvidia_folders ERROR_QUIET)
  find_program(pypi_nvcc nvcc PATHS ${nvidia_folders} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH NO_CACHE)
  if(pypi_nvcc)
    set(CMAKE_CUDA_COMPILER "${pypi_nvcc}")
    cmake_path(GET pypi_nvcc PARENT_PATH bin)
    # nvcc expects its libraries in lib64, and the wheels put them in lib.
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${bin}/../lib")
  endif()
endif()

if(TE_SOFTMAX_CUDA_ARCH STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90a-real 80-virtual)
elseif(TE_SOFTMAX_CUDA_ARCH STREQUAL "all")
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90a-real 80-virtual)
  # From the compute_80 PTX, so this is the code that their driver would make at first use.
  set(blackwell sm_100 sm_120)
elseif(TE_SOFTMAX_CUDA_ARCH MATCHES "^(sm_)?9\\.?0a?$")
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
elseif(TE_SOFTMAX_CUDA_ARCH MATCHES "^(sm_)?([0-9]+)\\.?([0-9]a?)$")
  set(arch ${CMAKE_MATCH_2}${CMAKE_MATCH_3})
  set(CMAKE_CUDA_ARCHITECTURES ${arch}-real ${arch}-virtual)
else()
  message(FATAL_ERROR
    "TE_SOFTMAX_CUDA_ARCH is '${TE_SOFTMAX_CUDA_ARCH}'; expected all, or one architecture, such as 80 or 90a")
endif()

enable_language(CUDA)
