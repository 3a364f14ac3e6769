add_executable(cpu_gemms cpu_gemms.cpp)
target_compile_options(cpu_gemms PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(cpu_gemms PRIVATE narrowgauge)
