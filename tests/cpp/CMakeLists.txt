find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(narrowgauge_tests ${test_sources})
target_compile_options(narrowgauge_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers -O1)
target_link_libraries(narrowgauge_tests PRIVATE narrowgauge_host $<TARGET_NAME_IF_EXISTS:narrowgauge_cuda>
                                                GTest::gtest_main Threads::Threads)
# More threads than small machines have, so that the threaded paths run everywhere.
gtest_discover_tests(narrowgauge_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES ENVIRONMENT OMP_NUM_THREADS=3)

add_test(NAME Package.ExportsOnlyTheCAbi
         COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:narrowgauge> -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF}
                 -DHEADER=${PROJECT_SOURCE_DIR}/include/narrowgauge.h -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)

if(NG_INSTALL)
  add_test(NAME Package.ExampleRunsAgainstAnInstalledCopy
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
                   -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/example -DGENERATOR=${CMAKE_GENERATOR}
                   -DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${CMAKE_CXX_FLAGS}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/run_example.cmake)
endif()

add_executable(fit_time_model ${PROJECT_SOURCE_DIR}/benchmarks/time_model/fit.cpp)
target_compile_options(fit_time_model PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(fit_time_model PRIVATE narrowgauge_host $<TARGET_NAME_IF_EXISTS:narrowgauge_cuda>)
add_test(NAME TimeModel.ChoosesNearlyTheBestMeasuredPlan COMMAND fit_time_model ${PROJECT_SOURCE_DIR}/benchmarks/time_model)
