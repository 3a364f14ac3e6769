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
