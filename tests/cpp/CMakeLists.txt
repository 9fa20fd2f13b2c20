find_package(GTest REQUIRED)

add_executable(plait_tests api_test.cpp numbers_test.cpp)
plait_compile_settings(plait_tests)
target_link_libraries(plait_tests PRIVATE plait GTest::gtest_main)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_sources(plait_tests PRIVATE cuda_abi_test.cpp)
  target_include_directories(plait_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

include(GoogleTest)
gtest_discover_tests(plait_tests)

# The example is built as an outside project would be, against the installed library.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
add_test(NAME Install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME Example
         COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp"
                 "${CMAKE_CURRENT_BINARY_DIR}/example" --build-generator "${CMAKE_GENERATOR}"
                 --build-options "-DCMAKE_PREFIX_PATH=${prefix}" --test-command decode_step)
set_tests_properties(Install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Example PROPERTIES FIXTURES_REQUIRED installed
                                        PASS_REGULAR_EXPRESSION "y = 16\ny = 24\ny = 28\n")
