cmake_minimum_required(VERSION 3.25)

file(STRINGS include/narrowgauge.h version REGEX "^#define NG_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/narrowgauge.h)
project(narrowgauge VERSION ${version} DESCRIPTION "8-bit and 4-bit GEMMs and MoE layers for LLM inference"
        LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/FindNvcc.cmake)

option(NG_WITH_CUDA "Build the CUDA back end" ${NG_NVCC_USABLE})
set(NG_OTHER_GPUS "89;100;120" CACHE STRING "Compute capabilities to build the portable kernels for, besides Hopper")
option(NG_BUILD_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(NG_BUILD_TORCH "Build the torch binding" OFF)
option(NG_BUILD_BENCHMARKS "Build the C++ benchmarks" OFF)
option(NG_INSTALL "Install the library, its header and its CMake package" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Everything that needs no CUDA toolkit. The tests link these objects, so that they can reach internals.
file(GLOB host_sources CONFIGURE_DEPENDS src/api/*.cpp src/core/*.cpp src/cpu/*.cpp src/plan/*.cpp)
add_library(narrowgauge_host OBJECT ${host_sources})
target_include_directories(narrowgauge_host PUBLIC include src)
target_compile_definitions(narrowgauge_host PRIVATE NG_VERSION="${PROJECT_VERSION}")
# Without contraction a value has the same bits in a vector loop and in its scalar tail. Without traps, loops
# that hold a comparison can be vectorised. Neither flag changes IEEE results.
target_compile_options(narrowgauge_host PRIVATE -Wall -Wextra -Werror=switch -ffp-contract=off -fno-trapping-math)

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(narrowgauge_host PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "narrowgauge: OpenMP was not found, so the CPU back end will use one thread")
endif()

add_library(narrowgauge SHARED)
add_library(narrowgauge::narrowgauge ALIAS narrowgauge)
target_link_libraries(narrowgauge PRIVATE narrowgauge_host)
target_include_directories(narrowgauge PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The script also hides the static CUDA runtime, which must not meet the copy that a host program loads.
set(export_script ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(narrowgauge PRIVATE LINKER:--version-script=${export_script} LINKER:--no-undefined)
set_target_properties(narrowgauge PROPERTIES LINK_DEPENDS ${export_script} LINKER_LANGUAGE CXX)
include(cmake/Soname.cmake)

if(NG_WITH_CUDA)
  include(cmake/CudaBackend.cmake)
elseif(NG_NVCC_USABLE)
  message(STATUS "narrowgauge: this build is CPU-only, because NG_WITH_CUDA is off")
else()
  message(STATUS "narrowgauge: this build is CPU-only, because ${NG_NVCC_PROBLEM}")
endif()

if(NG_INSTALL)
  include(cmake/Install.cmake)
endif()
if(NG_BUILD_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(NG_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(NG_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/released)
endif()
