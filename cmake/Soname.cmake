# The library answers to two names. Its soname has the major version alone, since each release serves the programs
# of earlier ones. Programs that were linked against 0.1 ask for plain libnarrowgauge.so.
if(NOT NG_BUILD_TORCH)
  set_target_properties(narrowgauge PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  return()
endif()

# A Python package can hold no symlink. There the library is libnarrowgauge.so, and the file that has its soname is
# an empty library that depends on it.
set(soname libnarrowgauge.so.${PROJECT_VERSION_MAJOR})
set_target_properties(narrowgauge PROPERTIES NO_SONAME ON)
target_link_options(narrowgauge PRIVATE LINKER:-soname,${soname})

# The linker records a dependency by its soname, so the real library cannot supply the plain name.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(narrowgauge_plain_name SHARED ${PROJECT_BINARY_DIR}/empty.cpp)
set_target_properties(narrowgauge_plain_name PROPERTIES OUTPUT_NAME narrowgauge LIBRARY_OUTPUT_DIRECTORY plain-name)

add_library(narrowgauge_soname SHARED ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(narrowgauge_soname PRIVATE narrowgauge_plain_name)
target_link_options(narrowgauge_soname PRIVATE LINKER:--no-as-needed)
set_target_properties(narrowgauge_soname PROPERTIES OUTPUT_NAME narrowgauge SUFFIX .so.${PROJECT_VERSION_MAJOR}
                                                    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
add_dependencies(narrowgauge narrowgauge_soname)
