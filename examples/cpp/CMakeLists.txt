cmake_minimum_required(VERSION 3.22)
project(decode_step LANGUAGES CXX)

find_package(plait REQUIRED)
add_executable(decode_step decode_step.cpp)
target_link_libraries(decode_step PRIVATE plait::plait)
