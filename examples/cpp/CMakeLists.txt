cmake_minimum_required(VERSION 3.25)
project(moe_layer LANGUAGES CXX)

find_package(narrowgauge 0.2 REQUIRED)

add_executable(moe_layer moe_layer.cpp)
target_compile_features(moe_layer PRIVATE cxx_std_20)
target_link_libraries(moe_layer PRIVATE narrowgauge::narrowgauge)
