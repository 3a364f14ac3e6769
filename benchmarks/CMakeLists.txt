add_executable(cpu_products cpu_products.cpp)
target_compile_options(cpu_products PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(cpu_products PRIVATE narrowgauge)
