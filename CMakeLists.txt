cmake_minimum_required(VERSION 3.22)
project(plait VERSION 0.1.0 LANGUAGES CXX)

option(PLAIT_PYTHON "Build the Python binding" OFF)
option(PLAIT_TESTS "Build the C++ tests" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

function(plait_compile_settings target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src"
                                               "${PROJECT_SOURCE_DIR}/include")
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-psabi)
endfunction()

# Adds sources to a target. Those named *_simd.cpp are compiled once for each instruction set.
function(plait_sources target)
  set(plain ${ARGN})
  set(simd ${ARGN})
  list(FILTER plain EXCLUDE REGEX "_simd\\.cpp$")
  list(FILTER simd INCLUDE REGEX "_simd\\.cpp$")
  target_sources(${target} PRIVATE ${plain})
  plait_compile_settings(${target})

  set(isas portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas avx2)
  endif()
  set(avx2_flags -mavx2 -mfma -mf16c)
  foreach(isa IN LISTS isas)
    add_library(${target}_${isa} OBJECT ${simd})
    plait_compile_settings(${target}_${isa})
    target_compile_definitions(${target}_${isa} PRIVATE PLAIT_ISA=${isa})
    target_compile_options(${target}_${isa} PRIVATE -ffp-contract=fast ${${isa}_flags})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

# Kernels are compiled at run time, from the .cuh files and every header that they reach.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.cuh)
file(GLOB_RECURSE all_headers CONFIGURE_DEPENDS src/*.cuh src/*.h include/*.h)
set(embedded "${PROJECT_BINARY_DIR}/embedded.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DHEADERS=${kernel_headers}"
          "-DOUTPUT=${embedded}" -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${all_headers} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/core/*.cpp src/cpu/*.cpp src/runtime/*.cpp
     src/ops/*.cpp)
add_library(plait STATIC "${embedded}")
add_library(plait::plait ALIAS plait)
plait_sources(plait ${sources})
target_compile_features(plait PUBLIC cxx_std_20)
# Most of a small file's time goes on the standard headers, so a few large ones build much sooner.
option(PLAIT_UNITY "Compile the library's sources in batches" ON)
set_target_properties(plait PROPERTIES UNITY_BUILD ${PLAIT_UNITY} UNITY_BUILD_BATCH_SIZE 16)
target_include_directories(plait PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                        $<INSTALL_INTERFACE:include>)
target_link_libraries(plait PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

# The C API, for engines in other languages and in older C++. It exports nothing else.
file(GLOB c_api_sources CONFIGURE_DEPENDS src/c_api/*.cpp)
add_library(plait_c SHARED ${c_api_sources})
add_library(plait::plait_c ALIAS plait_c)
plait_compile_settings(plait_c)
target_compile_definitions(plait_c PRIVATE PLAIT_VERSION="${PROJECT_VERSION}")
target_include_directories(plait_c PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                          $<INSTALL_INTERFACE:include>)
target_link_libraries(plait_c PRIVATE plait)
set(exports "${PROJECT_SOURCE_DIR}/src/c_api/exports.map")
target_link_options(plait_c PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
set_target_properties(plait_c PROPERTIES SOVERSION 1 UNITY_BUILD ${PLAIT_UNITY}
                                         LINK_DEPENDS "${exports}")
configure_file(cmake/plait_c.pc.in plait_c.pc @ONLY)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(plaitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS plait EXPORT plait ARCHIVE DESTINATION lib COMPONENT library)
install(DIRECTORY include/plait DESTINATION include COMPONENT library)
install(EXPORT plait FILE plaitTargets.cmake NAMESPACE plait:: DESTINATION lib/cmake/plait
        COMPONENT library)
install(TARGETS plait_c EXPORT plait_c LIBRARY DESTINATION lib COMPONENT library)
install(EXPORT plait_c FILE plait_cTargets.cmake NAMESPACE plait:: DESTINATION lib/cmake/plait
        COMPONENT library)
install(FILES "${PROJECT_BINARY_DIR}/plait_c.pc" DESTINATION lib/pkgconfig COMPONENT library)
install(FILES cmake/plaitConfig.cmake "${PROJECT_BINARY_DIR}/plaitConfigVersion.cmake"
        DESTINATION lib/cmake/plait COMPONENT library)

if(PLAIT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp src/bench/*.cpp)
  python_add_library(plait_binding MODULE WITH_SOABI USE_SABI 3.10)
  plait_sources(plait_binding ${binding_sources})
  set_target_properties(plait_binding PROPERTIES OUTPUT_NAME _binding CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(plait_binding PRIVATE plait)
  target_link_options(plait_binding PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS plait_binding LIBRARY DESTINATION plait COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(PLAIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
