# Installs today's library, checks its names, and runs on it a program that was linked against release 0.1.0's.
function(require_name file kind name)
  execute_process(COMMAND ${READELF} --dynamic ${file} OUTPUT_VARIABLE entries COMMAND_ERROR_IS_FATAL ANY)
  if(NOT entries MATCHES "\\(${kind}\\)[^\n]*\\[${name}\\]")
    message(FATAL_ERROR "${file} has no ${kind} entry ${name}:\n${entries}")
  endif()
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${SCRATCH}
                COMMAND_ERROR_IS_FATAL ANY)
set(folder ${SCRATCH}/${LIBDIR})

string(REGEX MATCH "^[0-9]+" major ${VERSION})
require_name(${folder}/libnarrowgauge.so SONAME libnarrowgauge.so.${major})
require_name(${PROGRAM} NEEDED libnarrowgauge.so)
execute_process(COMMAND ${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=${folder} ${PROGRAM} COMMAND_ERROR_IS_FATAL ANY)

# find_package(narrowgauge 0.1) must take it too.
set(PACKAGE_FIND_VERSION 0.1)
set(PACKAGE_FIND_VERSION_MAJOR 0)
include(${folder}/cmake/narrowgauge/narrowgaugeConfigVersion.cmake)
if(NOT PACKAGE_VERSION STREQUAL VERSION OR NOT PACKAGE_VERSION_COMPATIBLE)
  message(FATAL_ERROR "The CMake package is ${PACKAGE_VERSION}; it must be ${VERSION}, and serve a request for 0.1")
endif()
file(REMOVE_RECURSE ${SCRATCH})
