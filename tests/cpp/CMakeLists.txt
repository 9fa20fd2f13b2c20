find_package(GTest REQUIRED)

add_executable(plait_tests api_test.cpp attention_schedule_test.cpp c_api_test.cpp layers_test.cpp
                           numbers_test.cpp released_test.cpp)
plait_compile_settings(plait_tests)
target_compile_definitions(plait_tests PRIVATE PLAIT_VERSION="${PROJECT_VERSION}")
target_compile_options(plait_tests PRIVATE -O0)
target_link_libraries(plait_tests PRIVATE plait plait_c GTest::gtest_main)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_sources(plait_tests PRIVATE cuda_abi_test.cpp)
  target_include_directories(plait_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

include(GoogleTest)
gtest_discover_tests(plait_tests)

# The examples are built as outside projects would be, against the installed library.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
add_test(NAME Install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}"
                              --component library --prefix "${prefix}")
set_tests_properties(Install PROPERTIES FIXTURES_SETUP installed)

function(plait_test_example language program output)
  add_test(NAME Example.${language}
           COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test
                   "${PROJECT_SOURCE_DIR}/examples/${language}"
                   "${CMAKE_CURRENT_BINARY_DIR}/example_${language}"
                   --build-generator "${CMAKE_GENERATOR}"
                   --build-options "-DCMAKE_PREFIX_PATH=${prefix}" --test-command ${program})
  set_tests_properties(Example.${language} PROPERTIES FIXTURES_REQUIRED installed
                                                      PASS_REGULAR_EXPRESSION "${output}")
endfunction()
plait_test_example(cpp decode_step "y = 16\ny = 24\ny = 28\n")
plait_test_example(c fused_layer "y = 0.032\ny = 0.362\ny = 0.881\n")

add_test(NAME InstalledCApi COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/installed_c_api.sh" "${prefix}"
                                    "${PROJECT_SOURCE_DIR}/examples/c/fused_layer.c")
set_tests_properties(InstalledCApi PROPERTIES FIXTURES_REQUIRED installed)
