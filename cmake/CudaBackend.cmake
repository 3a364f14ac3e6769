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

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cpp)

# Other GPUs get every kernel but Hopper's own. Later cards compile them from Ada's PTX.
set(portable_sources ${cuda_sources})
list(FILTER portable_sources INCLUDE REGEX "\\.cu$")
list(FILTER portable_sources EXCLUDE REGEX "/src/cuda/(sm90/.*|moe/prepare\\.cu)$")
foreach(gpu IN LISTS NG_OTHER_GPUS)
  set(flags -gencode=arch=compute_${gpu},code=sm_${gpu})
  if(gpu EQUAL 89)
    list(APPEND flags -gencode=arch=compute_89,code=compute_89)
  endif()
  set_property(SOURCE ${portable_sources} APPEND PROPERTY COMPILE_OPTIONS ${flags})
endforeach()

# CI reads ptxas's report for register spills.
set(cuda_flags -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -Xptxas=-v -Xfatbin=-compress-all)
add_library(narrowgauge_cuda OBJECT ${cuda_sources})
target_include_directories(narrowgauge_cuda PRIVATE include src)
target_compile_options(narrowgauge_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>"
                                                "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch>")
target_link_libraries(narrowgauge_cuda PUBLIC CUDA::cudart_static)

target_compile_definitions(narrowgauge_host PUBLIC NG_WITH_CUDA)
target_link_libraries(narrowgauge PRIVATE narrowgauge_cuda)
string(JOIN ", sm_" built_for sm_90a ${NG_OTHER_GPUS})
message(STATUS "narrowgauge: building the CUDA back end for ${built_for} with nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
