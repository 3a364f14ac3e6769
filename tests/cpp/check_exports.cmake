# The library must export the header's functions and nothing else, and must load without CUDA, torch or Python.
execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)
list(SORT exported)

file(READ ${HEADER} header)
string(REGEX MATCHALL "\nNG_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")
list(SORT declared)

if(NOT exported STREQUAL declared)
  message(FATAL_ERROR "The library exports ${exported}\nbut the header declares ${declared}")
endif()

execute_process(COMMAND ${READELF} --dynamic ${LIBRARY} OUTPUT_VARIABLE needs COMMAND_ERROR_IS_FATAL ANY)
if(needs MATCHES "\\[lib(cuda|torch|python)[^]]*\\]")
  message(FATAL_ERROR "The library depends on ${CMAKE_MATCH_0}")
endif()
