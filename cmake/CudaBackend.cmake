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

# Only Hopper runs the kernels in these places. Cards after Blackwell compile the others from Ada's PTX.
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS src/cuda/sm90/*.cu src/cuda/moe/prepare.cu)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cpp)
set(built_for sm_90a)
if(NG_ALL_GPUS)
  set(built_for "sm_89, sm_90a, sm_100 and sm_120")
  set(portable_sources ${cuda_sources})
  list(FILTER portable_sources INCLUDE REGEX "\\.cu$")
  list(REMOVE_ITEM portable_sources ${hopper_sources})
  set_property(SOURCE ${portable_sources} PROPERTY COMPILE_OPTIONS
               -gencode=arch=compute_89,code=sm_89 -gencode=arch=compute_89,code=compute_89
               -gencode=arch=compute_100,code=sm_100 -gencode=arch=compute_120,code=sm_120)
endif()

# CI reads ptxas's report for register spills.
set(cuda_flags -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -Xptxas=-v)
add_library(narrowgauge_cuda OBJECT ${cuda_sources})
target_include_directories(narrowgauge_cuda PRIVATE include src)
target_compile_options(narrowgauge_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>"
                                                "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
set_property(SOURCE src/cuda/runtime/backend.cpp PROPERTY COMPILE_DEFINITIONS NG_ALL_GPUS=$<BOOL:${NG_ALL_GPUS}>)
target_link_libraries(narrowgauge_cuda PUBLIC CUDA::cudart_static)

target_compile_definitions(narrowgauge_host PUBLIC NG_WITH_CUDA)
target_link_libraries(narrowgauge PRIVATE narrowgauge_cuda)
message(STATUS "narrowgauge: building the CUDA back end for ${built_for} with nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
