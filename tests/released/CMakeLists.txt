enable_language(C)

# Each program is built against the released header, which is in this folder, and against today's.
foreach(source program layout)
  foreach(header Released Current)
    set(target released_${source}_${header})
    add_executable(${target} ${source}.c)
    if(header STREQUAL Released)
      target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    endif()
    target_compile_options(${target} PRIVATE -Wall -Werror=incompatible-pointer-types -Werror=int-conversion
                                             -Werror=implicit-function-declaration)
    target_link_libraries(${target} PRIVATE narrowgauge m)
    # The C++ driver brings the sanitizers' runtime where the library needs it.
    set_target_properties(${target} PROPERTIES C_STANDARD 11 LINKER_LANGUAGE CXX)
    add_test(NAME Released.${source}.${header}Header COMMAND ${target})
  endforeach()
endforeach()

# Release 0.1.0's soname was libnarrowgauge.so. This library has that name and those functions, which do nothing.
file(STRINGS narrowgauge.h functions REGEX "^NG_API ")
string(REGEX MATCHALL "ng_[a-z0-9_]+\\(" functions "${functions}")
list(JOIN functions "void) {}\nvoid " functions)
file(CONFIGURE OUTPUT names.c CONTENT "void @functions@void) {}\n" @ONLY)
add_library(released_names SHARED ${CMAKE_CURRENT_BINARY_DIR}/names.c)
set_target_properties(released_names PROPERTIES OUTPUT_NAME narrowgauge C_VISIBILITY_PRESET default)

add_executable(released_program_as_linked program.c)
target_include_directories(released_program_as_linked PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(released_program_as_linked PRIVATE released_names m)
set_target_properties(released_program_as_linked PROPERTIES C_STANDARD 11 LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)
if(NG_INSTALL)
  add_test(NAME Released.program.FindsTheInstalledLibrary
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DPROGRAM=$<TARGET_FILE:released_program_as_linked>
                   -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/installed -DLIBDIR=${CMAKE_INSTALL_LIBDIR}
                   -DVERSION=${PROJECT_VERSION} -DREADELF=${CMAKE_READELF}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/run_linked.cmake)
endif()
