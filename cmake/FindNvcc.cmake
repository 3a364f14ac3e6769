# Looks for a CUDA compiler without enabling the language, which would be an error where there is none.
# Sets NG_NVCC and NG_NVCC_USABLE, and NG_NVCC_PROBLEM when it is not usable.
set(oldest_nvcc 12.9)

if(CMAKE_CUDA_COMPILER)
  set(NG_NVCC ${CMAKE_CUDA_COMPILER})
elseif(DEFINED ENV{CUDACXX})
  set(NG_NVCC $ENV{CUDACXX})
else()
  find_program(NG_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
endif()

set(NG_NVCC_USABLE OFF)
set(NG_NVCC_PROBLEM "nvcc was not found")
if(NG_NVCC)
  execute_process(COMMAND ${NG_NVCC} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  if(NOT nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(NG_NVCC_PROBLEM "${NG_NVCC} does not run")
  elseif(CMAKE_MATCH_1 VERSION_LESS oldest_nvcc)
    set(NG_NVCC_PROBLEM "${NG_NVCC} is release ${CMAKE_MATCH_1} and the kernels need ${oldest_nvcc} or later")
  else()
    set(NG_NVCC_USABLE ON)
  endif()
endif()
