# Adds src/cuda to the library.
if(NOT NG_NVCC_USABLE)
  message(FATAL_ERROR "NG_WITH_CUDA is on, but ${NG_NVCC_PROBLEM}")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${NG_NVCC})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake 3.25 cannot spell 90a, so the flag is given below
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
# CMake learns nvcc's flag for C++20 in 3.25.2, so its compiler checks run as C++17.
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
find_package(CUDAToolkit REQUIRED)

# Shared with the benchmarks. CI reads ptxas's report for register spills.
set(NG_CUDA_FLAGS -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -Xptxas=-v)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cpp)
add_library(narrowgauge_cuda OBJECT ${cuda_sources})
target_include_directories(narrowgauge_cuda PRIVATE include src)
target_compile_options(narrowgauge_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${NG_CUDA_FLAGS}>"
                                                "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
target_link_libraries(narrowgauge_cuda PUBLIC CUDA::cudart_static)

target_compile_definitions(narrowgauge_host PUBLIC NG_WITH_CUDA)
target_link_libraries(narrowgauge PRIVATE narrowgauge_cuda)
message(STATUS "narrowgauge: building the CUDA back end for sm_90a with nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
