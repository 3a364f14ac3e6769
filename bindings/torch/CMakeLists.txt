# The torch ops. They use torch's stable C ABI only, so one build serves every Python and every torch from 2.11.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
# A wheel keeps headers and libraries inside the package; conda keeps them in the environment's prefix.
set(torch_prefixes "${torch_dir}" "${torch_dir}/../../../..")
find_path(torch_include torch/csrc/stable/library.h PATHS ${torch_prefixes} PATH_SUFFIXES include
          NO_DEFAULT_PATH NO_CACHE)
find_library(torch_cpu torch_cpu PATHS ${torch_prefixes} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_dir OR NOT torch_include OR NOT torch_cpu)
  message(FATAL_ERROR "NG_BUILD_TORCH needs torch 2.11 or later, and ${Python_EXECUTABLE} does not have it")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(narrowgauge_torch MODULE ${sources} ${PROJECT_SOURCE_DIR}/src/core/footprint.cpp)
target_include_directories(narrowgauge_torch PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(narrowgauge_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)
target_compile_options(narrowgauge_torch PRIVATE -Wall -Wextra)
target_include_directories(narrowgauge_torch SYSTEM PRIVATE "${torch_include}")
# No torch CUDA library: CPU-only torch has none. `import torch` has loaded libtorch_cpu.so before this module.
target_link_libraries(narrowgauge_torch PRIVATE narrowgauge "${torch_cpu}" ${CMAKE_DL_LIBS})
set_target_properties(narrowgauge_torch PROPERTIES INSTALL_RPATH "$ORIGIN")

# Beside libnarrowgauge.so. In a wheel, the install prefix is the Python package's folder.
install(TARGETS narrowgauge_torch LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT torch)
